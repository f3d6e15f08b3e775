-- The slurm-colo job_submit module, for Lua 5.1 and later. job_submit.lua shows how to call it.
--
-- It saves a --colo job's request in AdminComment (slurm/request.py reads it), removes the GPU
-- request, and parks the job until the dispatcher binds it to a GPU. The job keeps its partition,
-- so Slurm applies the site's rules to it. Fields are cleared with "": nil is a Lua error.

local PARKED = 4294967295 -- as a begin time, Slurm shows this as Unknown
local ENFORCE_BINDING, TASKS_SET, CPUS_SET = 16, 16384, 32768 -- bitflags, from slurm.h
local GPU_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }
local OPTIONS = "role,mem,util,threads,slowdown,slo,metrics,profile,mps,lease,name,preload,swap"
local NOTES = "model,deadline,reserved,whole,wrapper,signal,default,gpus,bound,reader"
local MIB = { M = 1, G = 1024, T = 1024 * 1024 }

-- What the dispatcher owns while a job waits.
local GUARDED_FIELDS = {
    "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task",
    "req_nodes", "exc_nodes",
    "cpus_per_tres", "mem_per_tres", "tres_bind", "tres_freq",
}

local fit, state = ... -- colo_fit.lua and colo_state.lua
local given = fit.given

local function say(format, ...)
    slurm.log_user("%s", "colo: " .. string.format(format, ...):gsub("%c", "?"))
end

local function refuse(format, ...)
    say(format, ...)
    return slurm.ERROR
end

local function has_flag(job, flag)
    return job.bitflags % (2 * flag) >= flag
end

local function set_flag(job, flag, on)
    if has_flag(job, flag) ~= on then
        job.bitflags = job.bitflags + (on and flag or -flag)
    end
end

local function lists(list, wanted)
    return ("," .. (list or "") .. ","):find("," .. wanted .. ",", 1, true) ~= nil
end

-- The user's side sent these, so take no others than `keys`.
local function sent(job, keys)
    local values = {}
    for _, entry in pairs(job.spank_job_env or {}) do
        local key, value = entry:match("^COLO_(%l+)=(.*)$")
        if key and lists(keys, key) then
            values[key] = value
        end
    end
    return values
end

-- Launchers take any text on stderr for a failure, so only a person is told of an accepted job.
local function notify(job, format, ...)
    if sent(job, NOTES).reader then
        say(format, ...)
    end
end

-- Splits a list such as "gres:gpu:a100:2,gres/nic=1" into its GPU count, GPU model and the rest.
-- The count is nil if the list names no GPU.
local function split_gpus(list)
    local count, model, rest = nil, nil, {}
    for item in (list or ""):gmatch("[^,]+") do
        local bare = item:gsub("^gres[:/]", "")
        local tail = (bare .. ":"):match("^gpu([:=].*)$")
        if tail then
            local kind, number = tail:match("^(.*)[:=](%d+):$")
            kind = (kind or tail):match("[^:=]+")
            count, model = (count or 0) + tonumber(number or 1), kind or model
        else
            rest[#rest + 1] = item
        end
    end
    return count, model, table.concat(rest, ",")
end

-- For the sake of its step, colo_cli.lua has srun ask for no gres, or else for one shard. Puts the
-- GPUs back, and returns whether the step now relies on sharing.
local function unmask(pool, job)
    local notes = sent(job, NOTES)
    local model = (notes.model or ""):match("^[%w_.-]+$")
    local gpu = model and "gpu:" .. model or "gpu"
    if (notes.gpus or ""):find("^%d%d?%d?$") then
        job.tres_per_node = pool.gres_prefix .. gpu .. ":" .. notes.gpus
        return notes.bound ~= nil
    end
    local list, count = ((job.tres_per_node or "") .. ","):gsub("%f[%w]shard:1,", gpu .. ":1,")
    if count > 0 then
        job.tres_per_node = list:sub(1, -2)
    end
    return count > 0
end

local function number_in(text)
    return tonumber((text or ""):match("(%d+)$") or "")
end

-- The site's DefCpuPerGPU or DefMemPerGPU for the job's first partition.
local function site_default(pool, partitions, job, key)
    local name = (job.partition or ""):match("[^,]+") or next(partitions)
    return (pool.per_gpu[name] or {})[key] or (pool.per_gpu[""] or {})[key]
end

-- What the job asks of each of its nodes, with all that it gives per GPU worked out.
local function read_needs(pool, partitions, job)
    local need = { nodes = job.req_nodes, exclude = job.exc_nodes, features = job.features }
    for _, field in ipairs(GPU_FIELDS) do
        local count, model = split_gpus(job[field])
        need[field], need.model = given(count), model or need.model
        need.named = count and count + (need.named or 0) or need.named
    end
    local nodes = given(job.min_nodes) or 1
    local tasks = given(job.num_tasks) and math.ceil(job.num_tasks / nodes)
        or given(job.ntasks_per_node)
    need.node_count, need.tres_per_job = nodes, need.tres_per_job and need.tres_per_job / nodes
    local per_gpu = given(job.ntasks_per_tres)
    need.gpus = need.tres_per_job or need.tres_per_node
        or need.tres_per_task and need.tres_per_task * (tasks or 1)
        or need.tres_per_socket and need.tres_per_socket * (given(job.sockets_per_node) or 1)
        or per_gpu and math.ceil((tasks or 1) / per_gpu) or 1
    need.tasks = tasks or per_gpu and per_gpu * need.gpus
        or need.tres_per_task and math.ceil(need.gpus / need.tres_per_task)
    local cpus_set = has_flag(job, CPUS_SET)
    local mem_set = job.min_mem_per_node or job.min_mem_per_cpu
    need.cpus_per_gpu = number_in(job.cpus_per_tres)
        or not cpus_set and site_default(pool, partitions, job, "cpus")
    need.mem_per_gpu = number_in(job.mem_per_tres)
        or not mem_set and site_default(pool, partitions, job, "mem_mib")
    need.cpus = math.max((need.tasks or 1) * (given(job.cpus_per_task) or 1),
        (need.cpus_per_gpu or 0) * need.gpus, given(job.pn_min_cpus) or 1)
    need.cpus = math.ceil(need.cpus / (need.tasks or 1)) * (need.tasks or 1)
    need.mem_mib = need.mem_per_gpu and need.mem_per_gpu * need.gpus or job.min_mem_per_node
        or job.min_mem_per_cpu and job.min_mem_per_cpu * need.cpus
    return need
end

-- Whether the job's counts add up on each node. If not, it needs more nodes, or Slurm refuses it.
local function adds_up(job, need)
    local tasks, sockets = need.tasks or 1, given(job.sockets_per_node)
    return (need.tres_per_node or need.gpus) == need.gpus
        and (not need.tres_per_task or need.tres_per_task * tasks == need.gpus)
        and (not need.tres_per_socket or sockets and need.tres_per_socket * sockets == need.gpus)
        and (not given(job.ntasks_per_tres) or job.ntasks_per_tres * need.gpus == tasks)
        and tasks <= (given(job.ntasks_per_node) or tasks)
end

-- From 23.02, which also gave Lua all of Slurm's error codes, Slurm refuses a begin time after the
-- deadline. So such a job cannot be parked.
local function has_early_deadline(notes)
    return notes.deadline and slurm.ESLURM_NOT_SUPPORTED
end

-- Slurm gives each of a job's nodes the same gres, and we choose the nodes.
local function unshared_span(job, need, options)
    local per_task = need.tres_per_task or given(job.ntasks_per_tres)
    if options.role == "infer" then
        return "multi-node servers"
    elseif (given(job.max_nodes) or job.min_nodes) ~= job.min_nodes or need.gpus % 1 > 0
        or per_task and (given(job.num_tasks) or 0) % job.min_nodes > 0
        or (job.features or ""):find("[*%[]") then
        return "jobs whose nodes may differ"
    elseif given(job.req_switch) or given(job.contiguous) or given(job.segment_size) then
        return "jobs with --switches, --contiguous or --segment"
    end
end

-- The kind of job that it is, if that kind does not share.
local function unshared_kind(pool, job, need, notes, options)
    local span = need.node_count > 1 and unshared_span(job, need, options)
    if job.het_job_offset ~= slurm.NO_VAL then
        return "heterogeneous jobs"
    elseif need.named == 0 then
        return "jobs that ask for no GPU"
    elseif span then
        return span
    elseif need.gpus > pool.gpus_per_node then
        return "node-spanning jobs"
    elseif need.gpus > 1 and (job.tres_bind or ""):find("ma%l+_gpu") then
        return "map_gpu and mask_gpu jobs"
    elseif notes.whole then
        return notes.whole == "1" and "srun jobs with these options" or notes.whole:sub(1, 60)
    elseif has_early_deadline(notes) then
        return "jobs with a deadline"
    elseif (job.tres_freq or "") ~= "" then -- a GPU has one clock for all its tenants
        return "jobs with --gpu-freq"
    elseif slurm.EXPEDITED_REQUEUE and has_flag(job, slurm.EXPEDITED_REQUEUE) then
        return "jobs with --requeue=expedite" -- Slurm would hold one that we interrupt
    end
end

-- The dispatcher has the last word, and alone can look into groups.
local function may_set_slo(pool, job)
    local allowed = table.concat(pool.slo_users or { "@" }, ",")
    return allowed:find("@") or lists(allowed, job.user_name or "")
end

local function why_refused(pool, job, options, model)
    local largest_mib = 0
    for name, mib in pairs(pool.gpu_mib) do
        if not model or name == model then
            largest_mib = math.max(largest_mib, mib)
        end
    end
    local amount, unit = (options.mem or ""):upper():match("^(%d+%.?%d*)([MGT])")
    if job.shared == slurm.JOB_SHARED_NONE then
        return "--exclusive takes whole nodes and cannot share; drop it or drop --colo"
    elseif given(job.immediate) then
        return "--immediate cannot wait for placement; drop it or drop --colo"
    elseif amount and largest_mib > 0 and tonumber(amount) * MIB[unit] > largest_mib then
        return string.format(
            "--colo-mem=%s exceeds the pool's largest GPU (%gG); lower it or drop --colo",
            options.mem, math.floor(largest_mib / 102.4) / 10)
    elseif options.lease and not (job.script and job.requeue ~= 0 and sent(job, NOTES).signal) then
        return "--colo-lease is for a batch job that can be requeued and saves its work on a "
            .. "signal; add one, such as --signal=B:USR1@60, and drop any --no-requeue"
    elseif options.slo and not may_set_slo(pool, job) then
        return "only some users may set an SLO here; drop --colo-slo or ask your admin"
    elseif select(3, split_gpus(job.tres_per_node)):find("%f[%w]shard%f[%W]") then
        return "the dispatcher assigns the shards; ask for --gres=gpu:1 and --colo-mem=SIZE"
    end
end

-- Restates each per-GPU request for the whole job, since Slurm will see no GPU request.
local function remove_gpu_request(job, need)
    local nodes = need.node_count
    for _, field in ipairs(GPU_FIELDS) do
        if job[field] then
            job[field] = select(3, split_gpus(job[field]))
        end
    end
    if need.tasks and not given(job.num_tasks) and not given(job.ntasks_per_node) then
        job.num_tasks, job.min_cpus = need.tasks * nodes, need.cpus * nodes
        set_flag(job, TASKS_SET, true)
    end
    if nodes > 1 and need.tasks and (need.tres_per_task or given(job.ntasks_per_tres)) then
        job.ntasks_per_node = need.tasks -- or Slurm would crowd them on the first node
    end
    job.ntasks_per_tres = slurm.NO_VAL16
    if need.tasks and need.cpus > need.tasks * (given(job.cpus_per_task) or 1) then
        -- On one node, Slurm gives a job no more CPUs than its tasks need.
        job.cpus_per_task, job.min_cpus = need.cpus / need.tasks, need.cpus * nodes
    end
    if need.cpus_per_gpu then
        job.pn_min_cpus, job.min_cpus, job.cpus_per_tres = need.cpus, need.cpus * nodes, ""
    end
    if need.mem_per_gpu then
        job.min_mem_per_node, job.mem_per_tres = need.mem_mib, ""
        if job.script then
            job.environment.SLURM_COLO_MEM_PER_NODE = "" -- has the plugin hide the sum from the job
        end
    end
    job.tres_bind = ""
    set_flag(job, ENFORCE_BINDING, false)
    job.min_nodes, job.max_nodes = nodes, nodes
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

-- Saves the request, and parks the job without its GPUs.
local function take_over(pool, job, request, need)
    request.gpus = need.gpus > 1 and whole(need.gpus) or nil
    request.node_count = need.node_count > 1 and whole(need.node_count) or nil
    remove_gpu_request(job, need)
    request.model, request.gres = need.model, job.tres_per_node
    if job.script and not request.profile then
        request.args_file = state.save_arguments(pool.state_dir, job)
    end
    if request.by_default then
        job.environment.SLURM_COLO_BY_DEFAULT = "1" -- for spank/task.c
    end
    request.nodes, request.exclude = job.req_nodes, job.exc_nodes
    request.begin = whole(given(job.begin_time))
    request.throttle = (job.array_inx or ""):match("%%(%d+)$")
    job.admin_comment = (job.admin_comment and job.admin_comment .. " " or "") .. encode(request)
    job.begin_time = PARKED
end

-- Slurm then checks the request as it was written, and runs or refuses it.
local function leave_to_slurm(job, why, masked)
    if masked then -- its step asks for a shard, which a job of whole GPUs lacks
        return refuse("%s; change that, or drop --colo", why)
    end
    notify(job, "%s; this job is left to Slurm, on whole GPUs", why)
end

-- Slurm cannot apply these rules to a job whose GPUs it does not see.
local function why_ruled_out(pool, partitions, job, need)
    local limits, qoses = state.read_limits(pool.state_dir), job.qos or job.default_qos or ""
    if limits.closed then
        return "this site takes no new shared jobs for now"
    end
    for name, partition in pairs(partitions) do
        if partition.max_share == 0 then
            return "partition " .. name .. " gives each job whole nodes"
        end
        qoses = qoses .. "," .. (partition.qos or "")
    end
    for qos in qoses:gmatch("[^,]+") do
        if need.gpus * need.node_count > (limits["most " .. qos] or math.huge) then
            return "QOS " .. qos .. " has a limit on GPUs that only Slurm can judge"
        end
    end
end

local function why_unfit(pool, partitions, job, need)
    return not adds_up(job, need) and "its counts of GPUs and tasks do not fit its nodes"
        or fit.why_no_node(fit.shared_nodes(pool, partitions), need)
        or why_ruled_out(pool, partitions, job, need)
end

local function in_default_partitions(pool, partitions)
    for name in pairs(partitions) do
        if not lists(table.concat(pool.by_default or {}, ","), name) then
            return false
        end
    end
    return true
end

-- Whether the job asks for something that sharing would take from it.
local function would_lose(job, notes)
    return job.shared ~= slurm.NO_VAL16 and job.shared ~= slurm.JOB_SHARED_OK
        or (given(job.max_nodes) or 1) > 1 or notes.deadline
end

-- Its user did not ask to share. So this changes nothing, says nothing, and in doubt answers no.
local function shares_by_default(pool, partitions, job)
    local notes = sent(job, NOTES)
    if not (notes.default and job.script and in_default_partitions(pool, partitions)) then
        return false
    end
    local need = read_needs(pool, partitions, job)
    need.reserved = notes.reserved
    return need.named and not (would_lose(job, notes) or unshared_kind(pool, job, need, notes, {})
        or why_refused(pool, job, {}, need.model) or why_unfit(pool, partitions, job, need))
end

-- Returns nil for a job that is left to Slurm.
local function submit(pool, partitions, job, options, masked)
    local need, notes = read_needs(pool, partitions, job), sent(job, NOTES)
    need.reserved = notes.reserved
    local kind = unshared_kind(pool, job, need, notes, options)
    if kind then
        return leave_to_slurm(job, kind .. " do not share", masked)
    end
    local refusal = why_refused(pool, job, options, need.model)
    local why = why_unfit(pool, partitions, job, need)
    if refusal then
        return refuse("%s", refusal)
    elseif why then
        if not need.named then -- --colo alone asks for one
            local others = job.tres_per_node and job.tres_per_node .. "," or ""
            job.tres_per_node = others .. pool.gres_prefix .. "gpu:1"
        end
        return leave_to_slurm(job, why, masked)
    end
    options.signal, options.needs_shards = notes.signal, masked and "1" or nil
    take_over(pool, job, options, need)
    if options.by_default then
        notify(job, "jobs here share GPUs unless they say --colo=no; "
            .. "while this one waits, colo-status tells why")
    elseif job.script and not notes.wrapper then
        notify(job, "until this job is placed, squeue gives BeginTime as its reason; "
            .. "colo-status tells why it waits")
    end
    return slurm.SUCCESS
end

-- Slurm 22.05 drops our words here, and for slurm.ERROR it would say "Unspecified error".
local function refuse_change(...)
    say(...)
    return slurm.ESLURM_ACCESS_DENIED
end

local function modify(pool, partitions, change, job)
    local touched = given(change.begin_time) or given(change.min_nodes)
    for _, field in ipairs(GUARDED_FIELDS) do
        touched = touched or change[field]
    end
    if touched then
        return refuse_change("the dispatcher sets a --colo job's start time, GPUs and node; "
            .. "to change them, cancel the job and submit it again")
    end
    local nodes = given(job.min_nodes) or 1
    local cpus = math.max((given(change.min_cpus) or 0) / nodes, given(change.pn_min_cpus) or 0,
        math.ceil((given(change.num_tasks) or 1) / nodes) * (given(change.cpus_per_task) or 1))
    local suitable = change.partition
        and fit.shared_nodes(pool, fit.partitions_of(partitions, change)) or pool.nodes
    local why = fit.why_no_node(suitable, {
        features = change.features, cpus = cpus,
        mem_mib = change.min_mem_per_node
            or change.min_mem_per_cpu
                and change.min_mem_per_cpu * math.max(cpus, job.min_cpus / nodes),
    })
    if why then
        return refuse_change("%s; change that, or submit the job again without --colo", why)
    end
    return slurm.SUCCESS
end

local function from_submitit(job)
    return (job.script or ""):find(" -m submitit.core._submit ", 1, true)
end

-- Whether the job may be run again from its start. Slurm's own default, JobRequeue=1, leaves the
-- field unset. submitit's jobs are written to be requeued.
local function consents(job)
    return job.requeue == 1 or job.requeue ~= 0 and from_submitit(job)
end

-- pool: {
--     partition = NAME, gpu_mib = { MODEL = MIB }, gpus_per_node = N, slo_users = { NAME },
--     hosts = HOSTLIST, nodes = { NAME = { cpus = N, mem_mib = N, gpus = N, features = "a,b" } },
--     per_gpu = { PARTITION or "" = { cpus = N, mem_mib = N } }, by_default = { PARTITION },
--     mixed = true, unlike = { MODEL = HOSTLIST }, state_dir = PATH, gres_prefix = "gres/",
-- }
-- Both functions return nil for a job that does not share.
return function(pool)
    return {
        -- `site_rules` sees the request as the user wrote it, and returns its refusal if any.
        submit = function(job, partitions, site_rules)
            local options = sent(job, OPTIONS)
            local masked = options.role and unmask(pool, job)
            local consent = consents(job) and "1" or nil -- the site's rules cannot give it
            local refusal = site_rules()
            if refusal then
                return refusal
            end
            partitions = fit.partitions_of(partitions, job)
            if not options.role then
                local ok, shares = pcall(shares_by_default, pool, partitions, job)
                if not ok then
                    slurm.log_error("colo: %s", tostring(shares))
                end
                if not (ok and shares) then
                    return nil
                end
                options = { role = "train", by_default = "1" }
            end
            options.consent, options.submitit = consent, from_submitit(job) and "1" or nil
            -- After an uncaught error, Slurm would accept the job half rewritten.
            local ok, result = pcall(submit, pool, partitions, job, options, masked)
            if ok then
                return result
            end
            slurm.log_error("colo: %s", tostring(result))
            return refuse("cannot read this request; tell your admin, and drop --colo meanwhile")
        end,
        modify = function(change, job, partitions)
            if change.admin_comment then
                return slurm.SUCCESS -- the dispatcher: Slurm lets only admins send this field
            elseif (" " .. (job.admin_comment or "")):find(" colo/1?", 1, true) then
                return modify(pool, partitions, change, job)
            end
        end,
    }
end
