-- The slurm-colo job_submit module, for Lua 5.1 and later. job_submit.lua shows how to call it.
--
-- It saves a --colo job's request in AdminComment (slurm/request.py reads it), removes the GPU
-- request, routes the job to the pool and parks it until the dispatcher binds it to a GPU.
-- Fields are cleared with "": assigning nil is a Lua error.

local PARKED_S = 5 * 365 * 86400
local MAX_ARGUMENTS = 1000
local ENFORCE_BINDING, TASKS_SET, CPUS_SET = 16, 16384, 32768 -- bitflags, from slurm.h
local GPU_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }
local OPTIONS = "role,mem,util,threads,slowdown,slo,metrics,profile,mps"
local MIB = { M = 1, G = 1024, T = 1024 * 1024 }

-- What the dispatcher owns while a job waits.
local GUARDED_FIELDS = {
    "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task",
    "req_nodes", "exc_nodes", "partition",
}

local function refuse(format, ...)
    slurm.log_user("%s", "colo: " .. string.format(format, ...):gsub("%c", "?"))
    return slurm.ERROR
end

local function given(number)
    if number and number > 0 and number ~= slurm.NO_VAL and number ~= slurm.NO_VAL16 then
        return number
    end
end

local function set_flag(job, flag, on)
    if (job.bitflags % (2 * flag) >= flag) ~= on then
        job.bitflags = job.bitflags + (on and flag or -flag)
    end
end

local function lists(list, wanted)
    return ("," .. (list or "") .. ","):find("," .. wanted .. ",", 1, true) ~= nil
end

local function colo_options(job)
    local options = {}
    for _, entry in pairs(job.spank_job_env or {}) do
        local key, value = entry:match("^COLO_(%l+)=(.*)$")
        if key and lists(OPTIONS, key) then -- the user's side sent these, so take no others
            options[key] = value
        end
    end
    return options.role and options
end

-- Splits a list such as "gres:gpu:a100:2,gres/nic=1" into its GPU count, GPU model and the rest.
local function split_gpus(list)
    local count, model, rest = 0, nil, {}
    for item in (list or ""):gmatch("[^,]+") do
        local bare = item:gsub("^gres[:/]", ""):gsub("^shard:1$", "gpu") -- from colo_cli.lua
        local tail = (bare .. ":"):match("^gpu([:=].*)$")
        if tail then
            local kind, number = tail:match("^(.*)[:=](%d+):$")
            kind = (kind or tail):match("[^:=]+")
            count, model = count + tonumber(number or 1), kind or model
        else
            rest[#rest + 1] = item
        end
    end
    return count, model, table.concat(rest, ",")
end

local function requested_gpus(job)
    local tasks = given(job.num_tasks) or given(job.ntasks_per_node) or 1
    local times = { tres_per_task = tasks, tres_per_socket = given(job.sockets_per_node) }
    local gpus, model = 0, nil
    for _, field in ipairs(GPU_FIELDS) do
        local count, kind = split_gpus(job[field])
        gpus, model = math.max(gpus, count * (times[field] or 1)), kind or model
    end
    if given(job.ntasks_per_tres) and gpus == 0 then
        gpus = math.ceil(tasks / job.ntasks_per_tres)
    end
    return math.max(gpus, 1), model
end

-- How many GPUs each task is to see; nil for all.
local function gpus_per_task(job)
    local bind = job.tres_bind or ""
    local count = split_gpus(job.tres_per_task)
    if bind:find("none") then
        return nil
    elseif count > 0 then
        return count
    elseif bind:find("gpu") or given(job.ntasks_per_tres) then
        return tonumber(bind:match("per_task:(%d+)") or 1)
    end
end

local function why_unshared(pool, job, gpus)
    if job.het_job_offset ~= slurm.NO_VAL then
        return "heterogeneous"
    elseif (given(job.min_nodes) or 1) > 1 then
        return "multi-node"
    elseif gpus > (pool.gpus_per_node or 1) then
        return "node-spanning"
    elseif gpus > 1 and not job.script then
        return "interactive multi-GPU"
    elseif gpus > 1 and (job.tres_bind or ""):find("ma%l+_gpu") then
        return "map_gpu and mask_gpu"
    end
end

-- The dispatcher has the last word, and alone can look into groups.
local function may_set_slo(pool, job)
    local allowed = table.concat(pool.slo_users or { "@" }, ",")
    return allowed:find("@") or lists(allowed, job.user_name or "")
end

local function check(pool, job, options, model)
    local largest_mib, models = 0, {}
    for name, mib in pairs(pool.gpu_mib) do
        models[#models + 1] = name
        if not model or name == model then
            largest_mib = math.max(largest_mib, mib)
        end
    end
    table.sort(models)
    local amount, unit = (options.mem or ""):upper():match("^(%d+%.?%d*)([MGT])")
    if job.shared == slurm.JOB_SHARED_NONE then
        return refuse("--exclusive takes whole nodes and cannot share; drop it or drop --colo")
    elseif given(job.immediate) then
        return refuse("--immediate cannot wait for placement; drop it or drop --colo")
    elseif largest_mib == 0 then
        return refuse("the pool has no GPU of model %s; ask for %s, or drop --colo",
            model, table.concat(models, " or "))
    elseif amount and tonumber(amount) * MIB[unit] > largest_mib then
        return refuse("--colo-mem=%s exceeds the pool's largest GPU (%gG); lower it or drop --colo",
            options.mem, math.floor(largest_mib / 102.4) / 10)
    elseif options.slo and not may_set_slo(pool, job) then
        return refuse("only some users may set an SLO here; drop --colo-slo or ask your admin")
    elseif select(3, split_gpus(job.tres_per_node)):find("%f[%w]shard%f[%W]") then
        return refuse("the dispatcher assigns the shards; ask for --gres=gpu:1 and --colo-mem=SIZE")
    end
end

-- Restates each per-GPU request for the whole job, since Slurm will see no GPU request.
local function remove_gpu_request(job, gpus)
    for _, field in ipairs(GPU_FIELDS) do
        if job[field] then
            job[field] = select(3, split_gpus(job[field]))
        end
    end
    if given(job.ntasks_per_tres) then
        job.num_tasks = job.ntasks_per_tres * gpus
        job.min_cpus = math.max(given(job.min_cpus) or 1,
            job.num_tasks * (given(job.cpus_per_task) or 1))
        job.ntasks_per_tres = slurm.NO_VAL16
        set_flag(job, TASKS_SET, true)
    end
    local cpus = tonumber((job.cpus_per_tres or ""):match("(%d+)$") or "")
    if cpus then
        cpus = cpus * gpus
        job.cpus_per_task = math.max(1, math.floor(cpus / (given(job.num_tasks) or 1)))
        job.pn_min_cpus, job.min_cpus, job.cpus_per_tres = cpus, cpus, ""
        set_flag(job, CPUS_SET, true)
    end
    local mib = tonumber((job.mem_per_tres or ""):match("(%d+)$") or "")
    if mib then
        job.min_mem_per_node, job.mem_per_tres = mib * gpus, ""
    end
    job.tres_bind, job.tres_freq = "", ""
    set_flag(job, ENFORCE_BINDING, false)
    job.min_nodes, job.max_nodes = 1, 1
end

local function arguments(job)
    local argv = job.argv
    return argv and table.concat(argv, " ", 1, job.argc - 1):sub(1, MAX_ARGUMENTS)
end

local function encode(fields)
    local pairs_ = {}
    for key, value in pairs(fields) do
        if value ~= "" then
            pairs_[#pairs_ + 1] = key .. "=" .. value:gsub("[^%w._:/-]", function(c)
                return string.format("%%%02X", c:byte())
            end)
        end
    end
    table.sort(pairs_)
    return "colo/1?" .. table.concat(pairs_, "&")
end

local function whole(number)
    return number and string.format("%.0f", number)
end

local function park(pool, job, request, gpus, model)
    request.gpus = gpus > 1 and whole(gpus) or nil
    request.per_task = gpus > 1 and whole(gpus_per_task(job)) or nil
    remove_gpu_request(job, gpus)
    request.model, request.gres, request.args = model, job.tres_per_node, arguments(job)
    request.nodes, request.exclude = job.req_nodes, job.exc_nodes
    request.begin = whole(given(job.begin_time))
    request.throttle = (job.array_inx or ""):match("%%(%d+)$")
    request.partition = not lists(job.partition, pool.partition) and job.partition or nil
    job.admin_comment = (job.admin_comment and job.admin_comment .. " " or "") .. encode(request)
    job.partition = pool.partition
    job.begin_time = os.time() + PARKED_S
    return slurm.SUCCESS
end

local function keep_out(pool, job)
    if lists(job.partition, pool.partition) then
        return refuse("partition %s runs only --colo jobs that can share; "
            .. "add --colo or choose another partition", pool.partition)
    end
    return slurm.SUCCESS
end

local function submit(pool, job, options)
    local gpus, model = requested_gpus(job)
    local kind = why_unshared(pool, job, gpus)
    if not kind then
        return check(pool, job, options, model) or park(pool, job, options, gpus, model)
    elseif not lists(job.partition, pool.partition) then
        slurm.log_user("%s", "colo: " .. kind .. " jobs do not share; this one gets whole GPUs")
    end
    return keep_out(pool, job)
end

local function modify(pool, change, job)
    if not lists(job.partition, pool.partition) then
        return keep_out(pool, change)
    elseif change.admin_comment then
        return slurm.SUCCESS -- the dispatcher: Slurm lets only admins send this field
    end
    local touched = given(change.begin_time) or given(change.min_nodes)
    for _, field in ipairs(GUARDED_FIELDS) do
        touched = touched or change[field]
    end
    if touched then
        return refuse("the dispatcher sets a --colo job's start time, GPU, node and partition; "
            .. "to change them, cancel the job and submit it again")
    end
    return slurm.SUCCESS
end

-- pool: { partition = NAME, gpu_mib = { MODEL = MIB }, gpus_per_node = N, slo_users = { NAME } }
return function(pool)
    return {
        submit = function(job)
            local options = colo_options(job)
            if not options then
                return keep_out(pool, job)
            end
            -- After an uncaught error, Slurm would accept the job half rewritten.
            local ok, result = pcall(submit, pool, job, options)
            if ok then
                return result
            end
            slurm.log_error("colo: %s", tostring(result))
            return refuse("cannot read this request; tell your admin, and drop --colo meanwhile")
        end,
        modify = function(change, job)
            return modify(pool, change, job)
        end,
    }
end
