-- The slurm-colo module that finds out, for colo.lua, whether any shared node suits a job.
--
-- Slurm checks a parked job against its partition's rules, but without its GPUs. A job that no
-- shared node suits is left as it was written, so that Slurm runs or refuses it as a whole.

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

-- The first need that no node meets along with the earlier ones. `nodes` may lack any fact.
-- `need` may have nodes, exclude, reserved, features, model and node_count, and for each node
-- gpus, cpus and mem_mib.
local function why_no_node(nodes, need)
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
        { need.gpus, "has %.0f GPUs", function(_, node) return need.gpus <= node.gpus end },
        { need.cpus, "has %.0f CPUs", function(_, node)
            return need.cpus <= (node.cpus or math.huge)
        end },
        { need.mem_mib, "has %.0f MiB of memory", function(_, node)
            return need.mem_mib <= (node.mem_mib or math.huge)
        end },
    }
    local left = nodes
    if not next(nodes) then
        return "its partition has no node that shares"
    end
    for _, test in ipairs(tests) do
        if test[1] and test[1] ~= "" then
            local passing, count, of_all = {}, 0, false
            for name, node in pairs(nodes) do
                local passes = test[3](name, node)
                passing[name], of_all = passes and left[name] or nil, of_all or passes
                count = count + (passing[name] and 1 or 0)
            end
            if not next(passing) then
                return "no shared node " .. (of_all and "that suits the job otherwise " or "")
                    .. string.format(test[2], test[1])
            elseif count < (need.node_count or 1) then
                return string.format("fewer than %.0f shared nodes suit the job", need.node_count)
            end
            left = passing
        end
    end
end

-- The partitions that the job names, or else the default one. Slurm shows only those that the
-- user's groups may use.
local function partitions_of(partitions, job)
    local named, found = set_of(job.partition), {}
    for name, partition in pairs(partitions) do
        found[name] = (named[name] or not next(named) and partition.flag_default == 1)
            and partition or nil
    end
    return found
end

local members = {} -- by a partition's hostlist, since every job on the cluster comes this way

-- The shared nodes of these partitions, and whether the partitions have other nodes too.
local function shared_nodes(pool, partitions)
    local nodes, others = {}, false
    for _, partition in pairs(partitions) do
        local hostlist = partition.nodes or ""
        if not members[hostlist] then
            members[hostlist] = {}
            for name in pairs(pool.nodes) do
                if hostlist == "ALL" or has_host(hostlist, name) then
                    table.insert(members[hostlist], name)
                end
            end
        end
        for _, name in ipairs(members[hostlist]) do
            nodes[name] = pool.nodes[name]
        end
        others = others or partition.total_nodes > #members[hostlist]
    end
    return nodes, others
end

return {
    given = given, has_host = has_host, partitions_of = partitions_of,
    shared_nodes = shared_nodes, why_no_node = why_no_node,
}
