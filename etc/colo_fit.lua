-- The slurm-colo module that finds out, for colo.lua, why a job could never run in the pool.
--
-- Slurm checks a parked job without its GPUs, and against the pool only. What it would have said
-- about the job as it was written is therefore worked out here.

local function given(number)
    if number and number > 0 and number ~= slurm.NO_VAL and number ~= slurm.NO_VAL16 then
        return number
    end
end

local function set_of(list)
    local set = {}
    for item in (list or ""):gmatch("[^,]+") do
        set[item] = true
    end
    return set
end

-- Whether one entry of a hostlist, such as rack[1-2]n[01-08], stands for this name.
local function stands_for(entry, name)
    local head, ranges, tail = entry:match("^([^%[]*)%[(.-)%](.*)$")
    if not head then
        return entry == name
    end
    local digits = name:sub(1, #head) == head and name:match("^%d+", #head + 1) or ""
    for length = 1, #digits do
        local number = tonumber(digits:sub(1, length))
        for low, high in ranges:gmatch("(%d+)%-?(%d*)") do
            if number >= tonumber(low) and number <= (tonumber(high) or tonumber(low))
                and length == math.max(#low, #string.format("%.0f", number))
                and stands_for(tail, name:sub(#head + length + 1)) then
                return true
            end
        end
    end
    return false
end

local function entries(hostlist)
    local marked = hostlist:gsub("%b[]", function(ranges) return (ranges:gsub(",", ";")) end)
    return marked:gmatch("[^,%s]+")
end

local function has_host(hostlist, name)
    for entry in entries(hostlist) do
        if stands_for(entry, name) then
            return true
        end
    end
    return false
end

-- As slurm/constraint.py: & and | bind equally, from the left.
local function meets(tokens, features)
    local result, either = true, false
    for token in tokens do
        if token == ")" or token == "]" then
            break
        elseif token:find("^[&,|]") then
            either = token == "|"
        elseif not token:find("^%*") then
            local value = features[token:match("^[^*]*")] or false
            if token == "(" or token == "[" then
                value = meets(tokens, features)
            end
            result = either and (result or value) or not either and result and value
        end
    end
    return result
end

local function tokens_of(constraint)
    return (constraint:gsub("[&,|()%[%]]", " %0 ")):gmatch("%S+")
end

-- A partition's limit, which may be unset or infinite.
local function limit(number)
    return given(number) and number < slurm.NO_VAL and number or math.huge
end

-- The first need that no node meets along with the earlier ones. `nodes` may lack any fact.
local function unmet(nodes, partition, need)
    local function has_feature(wanted)
        return function(_, node)
            return not node.features or meets(tokens_of(wanted), set_of(node.features))
        end
    end
    local tests = {
        { need.nodes, "is the node %s", function(name) return has_host(need.nodes, name) end },
        { need.exclude, "is outside %s",
            function(name) return not has_host(need.exclude, name) end },
        { need.reserved, "is among the reserved %s",
            function(name) return has_host(need.reserved, name) end },
        { need.features, "meets the constraint %s", has_feature(need.features) },
        { need.model, "has a GPU of model %s", has_feature(need.model) },
        { need.gpus, "has %.0f GPUs", function(_, node) return need.gpus <= limit(node.gpus) end },
        { need.cpus, "has %.0f CPUs", function(_, node)
            return need.cpus <= math.min(limit(node.cpus), limit(partition.max_cpus_per_node))
        end },
        { need.mem_mib, "has %.0f MiB of memory", function(_, node)
            return need.mem_mib <= math.min(limit(node.mem_mib), limit(partition.max_mem_per_node))
        end },
    }
    local left = nodes
    for _, test in ipairs(tests) do
        if test[1] and test[1] ~= "" then
            local passing, count, of_all = {}, 0, false
            for name, node in pairs(nodes) do
                local passes = test[3](name, node)
                passing[name], of_all = passes and left[name] or nil, of_all or passes
                count = count + (passing[name] and 1 or 0)
            end
            if not next(passing) then
                return "no pool node " .. (of_all and "that suits the job otherwise " or "")
                    .. string.format(test[2], test[1])
            elseif count < (need.node_count or 1) then
                return string.format("fewer than %.0f pool nodes suit the job", need.node_count)
            end
            left = passing
        end
    end
end

-- Why no pool node can hold the job, if so. `need` may have nodes, exclude, reserved, features,
-- model and node_count, and for each node gpus, cpus and mem_mib.
local function why_no_node(pool, partitions, need)
    local partition = partitions[pool.partition] or {}
    local members, nodes = partition.nodes or "", pool.nodes or {}
    local named = need.nodes and need.nodes:match("^[^,%[]+$")
    if members == "ALL" then
        members = ""
    end
    if named and members ~= "" and not has_host(members, named) then
        return "node " .. named .. " is outside the pool"
    end
    if (need.node_count or 1) > math.max(partition.total_nodes or 0, 1) then
        return string.format("the pool has fewer than %.0f nodes", need.node_count)
    elseif (need.node_count or 1) > limit(partition.max_nodes) then
        return string.format("the pool gives a job at most %.0f nodes", partition.max_nodes)
    end
    local known = 0
    for _ in pairs(nodes) do
        known = known + 1
    end
    if known > 0 and known >= (partition.total_nodes or 0) then -- else nodes have come since setup
        return unmet(nodes, partition, need)
    end
end

-- Whether all the nodes of the job's own partitions have too few CPUs. Slurm would let it wait.
local function has_nowhere_else(partitions, job, cpus)
    local named = set_of(job.partition)
    for name, partition in pairs(partitions) do
        if (named[name] or not next(named) and partition.flag_default == 1)
            and partition.total_cpus >= cpus then
            return false
        end
    end
    return true
end

local function default_minutes(partition)
    return limit(given(partition.default_time) or partition.max_time)
end

-- Whether `partition` may turn away an account or QOS that `other` lets in. Slurm also lets in
-- the accounts below a listed one, which we cannot see, so equal lists are left to it.
local function stricter(partition, other, job)
    local account, qos = job.account or job.default_account, job.qos or job.default_qos
    for kind, name in pairs({ accounts = account, qos = qos }) do
        local allow, deny = partition["allow_" .. kind], partition["deny_" .. kind]
        if (allow or "") ~= "" and allow:upper() ~= "ALL" and allow ~= other["allow_" .. kind]
            and not set_of(allow)[name] or set_of(deny)[name] then
            return true
        end
    end
    return false
end

-- A job without --time keeps the default of the partition that it named. Under accounting Slurm
-- may lower a default to the job's MaxWall but not a stated limit, so there it is left alone.
local function default_time(pool, partitions, job)
    local ours = partitions[pool.partition]
    local theirs = partitions[(job.partition or ""):match("[^,]+")]
    local minutes = theirs and default_minutes(theirs)
    if minutes and not given(job.time_limit) and not job.default_account
        and minutes ~= default_minutes(ours) and minutes <= limit(ours.max_time) then
        return math.min(minutes, slurm.INFINITE)
    end
end

-- Returns why the partitions' rules keep the job out of the pool, and whether they also keep it
-- from running anywhere. `partitions` has only those that the user may use.
local function why_not_admitted(pool, partitions, job)
    local ours, minutes = partitions[pool.partition], given(job.time_min) or given(job.time_limit)
    if not ours then
        return "you may not use partition " .. pool.partition
    end
    local named, open, longest, default = set_of(job.partition), false, 0, 0
    for name in pairs(named) do
        local theirs = partitions[name]
        if theirs and theirs.state_up % 2 == 1 and not stricter(theirs, ours, job) then
            open, longest = true, math.max(longest, limit(theirs.max_time))
            default = math.max(default, default_minutes(theirs))
        end
    end
    if not next(named) then
        for _, theirs in pairs(partitions) do
            longest = theirs.flag_default == 1 and limit(theirs.max_time) or longest
        end
    elseif not open then
        return "partition " .. job.partition .. " is unknown, or closed to this job"
    end
    local hopeless = minutes and minutes > longest and not job.qos -- a QOS may lift the limit
    if stricter(ours, partitions[next(named) or ""] or ours, job) then
        return "partition " .. pool.partition .. " is closed to this account or QOS"
    elseif minutes and minutes > limit(ours.max_time) then
        return string.format("the pool's time limit is %.0f minutes", ours.max_time), hopeless
    elseif minutes and minutes > longest and next(named) then
        return string.format("the time limit of partition %s is %.0f minutes",
            job.partition, longest), hopeless
    elseif not minutes and default > default_minutes(ours)
        and not default_time(pool, partitions, job) then
        return string.format("without --time, the pool would end it after %.0f minutes",
            default_minutes(ours))
    end
end

return {
    given = given, default_time = default_time, has_nowhere_else = has_nowhere_else,
    why_no_node = why_no_node, why_not_admitted = why_not_admitted,
}
