-- The slurm-colo cli_filter module. cli_filter.lua shows how to call it.
--
-- A --colo job holds shards, not a GPU, so a step that asks for a GPU would be refused. This turns
-- srun's request for GPUs into one for the job's shards. It also tells job_submit what Slurm hides
-- from it. It runs as the user, so nothing relies on it for safety.

local GPU_OPTIONS = { "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket" }
local PER_GPU_OPTIONS = { -- and what to write instead
    { "mem-per-gpu", "mem" }, { "cpus-per-gpu", "cpus-per-task" }, { "ntasks-per-gpu", "ntasks" },
}

local function colo_given(options)
    local ours = (options.spank or {}).colo
    return ours and ours.colo ~= nil and ours.colo ~= "no"
end

local function text(value)
    return value ~= "" and value or nil
end

local function positive(value)
    local number = tonumber((value or ""):match("^%d+") or "") or 0
    return number > 0 and number ~= slurm.NO_VAL16 and number < slurm.NO_VAL and number or nil
end

local function whole(number)
    return string.format("%.0f", number)
end

-- To the SPANK plugin, which passes it on; see spank/filter.c.
local function tell(name, value)
    local descriptor = os.getenv("COLO_FILTER_FD")
    local file = descriptor and io.open("/proc/self/fd/" .. descriptor, "a")
    if file then
        file:write(name, "=", (value:gsub("%c", "?")), "\n")
        file:close()
    end
end

local function variable_for(option)
    return (option:upper():gsub("-", "_"))
end

-- What srun would have taken from the job's variables, had the plugin not hidden them.
local function inherited(option)
    return text(os.getenv("SLURM_COLO_" .. variable_for(option)))
end

-- The scontrol that lies beside the command that we run in comes first.
local function show(kind, name)
    local pipe = io.popen('command=$(PATH=$PATH:/usr/bin:/bin readlink /proc/$PPID/exe); '
        .. 'PATH=${command%/*}:$PATH scontrol -d -o show ' .. kind
        .. (name and " '" .. name:gsub("'", "") .. "'" or "") .. " 2>/dev/null </dev/null")
    local output = pipe:read("*a")
    pipe:close()
    return output
end

-- Of "2", "a100:2" or "a100".
local function count_and_model(request)
    local model, count = request:match("^(.-)[:=]?(%d*)$")
    if count ~= "" and model ~= "" and not request:find("^[:=]", #model + 1) then
        return 1, request -- the digits end the model's name
    end
    return tonumber(count) or 1, text(model)
end

-- Splits a list such as "cpu=2,gres/gpu:a100=1" into its request for GPUs and its other items.
local function split_gpus(list)
    local request, rest = nil, {}
    for item in (list or ""):gmatch("[^,]+") do
        local bare = item:gsub("^gres[:/]", "")
        local tail = bare == "gpu" and "1" or bare:match("^gpu[:=](.*)$")
        if tail then
            request = tail
        else
            rest[#rest + 1] = item
        end
    end
    return request, rest
end

-- srun takes no more nodes than it has tasks. It has yet to give each node one, if it names none.
local function nodes_of(options)
    local nodes, tasks = positive(options.nodes) or 1, positive(options.ntasks) or 1
    return (tasks > 1 or os.getenv("SLURM_NTASKS")) and math.min(nodes, tasks) or nodes
end

-- On each node.
local function tasks_of(options)
    return not os.getenv("SLURM_NTASKS") and positive(options["ntasks-per-node"])
        or math.ceil((positive(options.ntasks) or 1) / nodes_of(options))
end

local function per_task_request(options)
    return text(options["gpus-per-task"]) or split_gpus(options["tres-per-task"])
        or inherited("gpus-per-task") or split_gpus(inherited("tres-per-task"))
end

-- The count and model of the GPUs that srun asks for on each node, by Slurm's order of precedence.
local function requested_gpus(options)
    local per_node = split_gpus(options.gres) or text(options["gpus-per-node"])
        or not text(options.gpus) and inherited("gpus-per-node")
    local per_task, per_gpu = per_task_request(options), positive(inherited("ntasks-per-gpu"))
    local in_all = text(options.gpus) or inherited("gpus")
    if per_node then
        return count_and_model(per_node)
    elseif per_task then
        local count, model = count_and_model(per_task)
        return count * tasks_of(options), model
    elseif in_all then
        local count, model = count_and_model(in_all)
        local nodes = not text(options.gpus) and positive(os.getenv("SLURM_JOB_NUM_NODES"))
        return math.ceil(count / (nodes or nodes_of(options))), model
    elseif per_gpu then
        return math.ceil(tasks_of(options) / per_gpu)
    elseif text(options["gpus-per-socket"]) then
        return count_and_model(options["gpus-per-socket"])
    end
end

-- As --gpu-bind writes it; nil if each task sees all of the step's GPUs.
local function binding_of(options)
    local function of_gpus(tres_bind)
        return (tres_bind or ""):match("gpu:([^+]+)")
    end
    local per_task, per_gpu = per_task_request(options), inherited("ntasks-per-gpu")
    local binding = text(options["gpu-bind"]) or of_gpus(options["tres-bind"])
        or inherited("gpu-bind") or of_gpus(inherited("tres-bind"))
        or per_task and "per_task:" .. whole((count_and_model(per_task)))
        or per_gpu and "single:" .. per_gpu
    return binding and binding:gsub("^verbose,", "")
end

-- From Slurm 23.02 on, srun's own options show in its tasks' variables.
local function pass_variables(options, binding)
    if not slurm.ESLURM_NOT_SUPPORTED then
        return
    end
    for _, name in ipairs({ "gpus", "gpus-per-node", "gpus-per-socket" }) do
        if options[name] then
            tell(variable_for(name), options[name])
        end
    end
    local per_task = text(options["gpus-per-task"]) or split_gpus(options["tres-per-task"])
    if per_task then
        local _, rest = split_gpus(options["tres-per-task"] or inherited("tres-per-task"))
        if #rest == 0 and positive(options["cpus-per-task"]) then
            rest[1] = "cpu=" .. options["cpus-per-task"]
        end
        local count, model = count_and_model(per_task)
        rest[#rest + 1] = "gres/gpu" .. (model and ":" .. model or "") .. "=" .. whole(count)
        tell("TRES_PER_TASK", table.concat(rest, ","))
    end
    if binding then
        tell("TRES_BIND", "gres/gpu:" .. binding)
    end
end

-- Slurm lets a filter change an option but not remove it.
local function replace_gpu_request(options, shards)
    pass_variables(options, binding_of(options))
    local _, gres = split_gpus(options.gres)
    gres[#gres + 1] = shards
    if #gres > 0 and options.gres ~= "none" then
        options.gres = table.concat(gres, ",")
    end
    -- Slurm 22.05 crashes a task that holds shards under a binding such as "none", or the one that
    -- an emptied --gpus-per-task implies. This one it passes over.
    if options["gpus-per-task"] or options["gpu-bind"] then
        options["gpu-bind"] = "per_task:1"
    end
    for _, name in ipairs(GPU_OPTIONS) do
        if options[name] then
            options[name] = ""
        end
    end
    local per_task, rest = split_gpus(options["tres-per-task"])
    if per_task then
        options["tres-per-task"] = table.concat(rest, ",")
    end
end

-- Slurm refuses these without a GPU. Returns the first that is given, and what to write instead.
local function per_gpu_option(options)
    for _, pair in ipairs(PER_GPU_OPTIONS) do
        if positive(options[pair[1]]) then
            return pair[1], pair[2]
        end
    end
end

-- The types of the job's GPUs, such as g2, and the shards that it holds of each on a node.
local function held_shards(job_id)
    local job, types, each = show("job", job_id), {}, nil
    if job:find("[ =]colo/1%?") or job:find("shard:g%d") then
        local of_all_nodes = job:match(" NumNodes=(%d+)") ~= "1"
        local gres = job:match(of_all_nodes and " GRES=(%S+)" or " JOB_GRES=(%S+)") or ""
        for kind, count in gres:gmatch("shard:(g?%d-):?(%d+)%f[^%w:]") do
            if count ~= "0" then -- where Slurm picked the GPU, it also lists the others
                types[#types + 1], each = kind, tonumber(count)
            end
        end
    end
    return types, each
end

-- How many GPUs the job's earlier steps have named. Appending is atomic, so no two get the same.
local function take_turn(gpus)
    local path, stat = os.getenv("COLO_STEP_TURNS"), io.open("/proc/self/stat")
    local mine, file = stat:read("*n") .. " " .. whole(gpus), path and io.open(path, "a+")
    local taken, turn = 0, 0
    stat:close()
    if file then
        file:write(mine, "\n")
        file:seek("set")
        for line in file:lines() do
            turn = line == mine and taken or turn
            taken = taken + (tonumber(line:match(" (%d+)$")) or 0)
        end
        file:close()
    end
    return turn
end

-- All that the job holds of so many GPUs, so that the next step gets others or waits for these.
local function shards_for(types, each, gpus)
    if gpus == 1 or slurm.ESLURM_NOT_SUPPORTED then
        return "shard:" .. whole(each * gpus)
    end
    -- Slurm 22.05 takes no more than one GPU's shards unless the step names the GPUs.
    local items, first = {}, gpus < #types and take_turn(gpus) or 0
    for index = 1, gpus do
        items[index] = "shard:" .. types[(first + index - 1) % #types + 1] .. ":" .. whole(each)
    end
    return table.concat(items, ",")
end

local function restate_per_gpu(options, gpus)
    local mib, cpus = positive(inherited("mem-per-gpu")), positive(inherited("cpus-per-gpu"))
    if mib and not (text(options.mem) or text(options["mem-per-cpu"])) then
        options.mem = whole(mib * gpus)
        tell("MEM_PER_NODE", "")
    end
    if cpus and not positive(options["cpus-per-task"]) then
        options["cpus-per-task"] = whole(math.max(1, math.floor(cpus * gpus / tasks_of(options))))
        tell("CPUS_PER_TASK", "")
        if not (per_task_request(options) or text(options["tres-per-task"])) then
            tell("TRES_PER_TASK", "")
        end
    end
    if inherited("ntasks-per-gpu") then
        tell("NTASKS_PER_TRES", inherited("ntasks-per-gpu"))
    end
end

local function rewrite_step(options, job_id)
    local gpus, binding = requested_gpus(options), binding_of(options)
    local elsewhere = job_id == os.getenv("SLURM_JOB_ID")
        and os.getenv("SLURM_JOB_GPUS") and not os.getenv("SLURM_SHARDS_ON_NODE")
    local per_gpu = inherited("mem-per-gpu") or inherited("cpus-per-gpu") or per_gpu_option(options)
    if elsewhere or not (gpus or binding or per_gpu) then
        return
    end
    local types, each = held_shards(job_id)
    local option, instead = per_gpu_option(options)
    if not each then
        return
    elseif options.gres == "none" or gpus == 0 then
        return replace_gpu_request(options)
    elseif option then
        return string.format("under --colo, a step cannot take --%s; write --%s, "
            .. "or give the option to sbatch or salloc", option, instead)
    elseif (gpus or 0) > #types then
        return string.format("this step asks for %s GPUs, and its job has %d; ask for fewer",
            whole(gpus), #types)
    end
    if binding == "closest" then -- we know no GPU's CPUs, so the tasks get the GPUs in order
        tell("BINDING", "single:" .. whole(math.ceil(tasks_of(options) / (gpus or #types))))
    elseif binding then
        tell("BINDING", binding)
    end
    replace_gpu_request(options, gpus and shards_for(types, each, gpus))
    restate_per_gpu(options, gpus or #types)
end

-- srun asks for its job and for its step in the same words. A request that this leaves as it is,
-- job_submit leaves unshared.
local function rewrite_job(pool, options, untyped)
    local gpus, model = requested_gpus(options)
    local nodes, binding = nodes_of(options), binding_of(options)
    local gres, others = split_gpus(options.gres)
    local in_all = text(options.gpus) and count_and_model(options.gpus)
    local keeps_gres = #others > 0 or gres and not os.getenv("COLO_FILTER_DROPS_GRES")
    if gpus == 0 or (gpus or 1) > pool.gpus_per_node then
        return
    elseif text(options["gpu-freq"]) then
        return tell("whole", "jobs with --gpu-freq")
    elseif per_gpu_option(options) then
        return tell("whole", "srun jobs with options per GPU")
    elseif (in_all or 0) % nodes > 0 or (options.nodes or ""):find(nodes .. "%-")
            and options.nodes ~= nodes .. "-" .. nodes and nodes > 1
        or per_task_request(options) and (positive(options.ntasks) or 1) > nodes
            and positive(options.ntasks) % nodes > 0 then
        return tell("whole", "jobs whose nodes may differ")
    elseif not gpus or gpus == 1 and keeps_gres then
        replace_gpu_request(options, gpus and "shard:1")
    elseif keeps_gres then
        return tell("whole", "srun jobs with this --gres")
    else -- a step that names no gres has all of its job's, be they shards or whole GPUs
        replace_gpu_request(options)
        tell("gpus", whole(gpus))
        if binding then
            tell("BINDING", binding == "closest" and "single:"
                .. whole(math.ceil(tasks_of(options) / gpus)) or binding)
            tell("bound", "1")
        end
    end
    if model or untyped then
        tell("model", model or untyped)
    end
end

-- Slurm empties a job's logs at each start. So that a requeue of ours loses no output, they are
-- opened for appending, and spank/logs.c empties them whenever Slurm alone would have.
local function keep_logs(options)
    if options.type == "sbatch" and not text(options["open-mode"])
        and options.requeue ~= "no-requeue" then
        options["open-mode"] = "append"
        tell("FRESH_LOGS", "1")
    end
end

local function describe_job(options)
    if options.gres == "none" then
        tell("whole", "jobs that ask for no GPU")
    end
    if options["test-only"] == "set" then
        io.stderr:write("colo: a --colo job starts once it is placed; ",
            "Slurm cannot tell when that will be\n")
    end
    if (options.signal or ""):find("^[%w:@]+$") and options.signal ~= "0@0" then -- Slurm's "none"
        tell("signal", options.signal)
    end
    if (options.deadline or ""):find("%d") then
        tell("deadline", "1")
    end
    -- job_submit has slurm.reservations, but a deleted one can stay there and crash slurmctld.
    local reserved = {}
    for name in (options.reservation or ""):gmatch("[^,]+") do
        local reservation = show("reservation", name)
        local nodes = reservation:match(" Nodes=([^(%s]%S*)")
        if not nodes or reservation:find("ANY_NODES") or reservation:find("FLEX") then
            return
        end
        reserved[#reserved + 1] = nodes
    end
    if #reserved > 0 then
        tell("reserved", table.concat(reserved, ","))
    end
end

-- The kind of job that it is, if only Slurm can choose its nodes. The dispatcher can keep a job
-- below one switch or within one block, and no more. job_submit sees few of these options.
local function topology_wish(options)
    local nodes = positive(options.nodes) or 1
    if options.exclusive == "topo" then
        return "jobs with --exclusive=topo"
    elseif nodes == 1 then
        return
    elseif positive(options.switches) or positive(options.segment)
        or options.contiguous == "set" then
        return "jobs with --switches, --contiguous or --segment"
    end
    local named = (options.partition or ""):match("[^,]+")
    local partition = show("partition", named):match(named and ".*" or " Default=YES[^\n]*") or ""
    local topology = show("topology", partition:match(" Topology=(%S+)"))
    if topology:find("^BlockName=") then -- BlockSize is shown only from Slurm 24.11
        local size = tonumber(topology:match(" BlockSize=(%d+)") or "")
            or select(2, show("hostnames", topology:match(" Nodes=(%S+)")):gsub("\n", ""))
        return nodes > size and "jobs larger than a block"
    end
    return topology:find("^%w+Name=") and not topology:find("^SwitchName=")
        and "multi-node jobs in this topology"
end

-- Returns the reason, if the request must be refused.
local function pre_submit(pool, mixed, options)
    local untyped = mixed and mixed.untype(options)
    if untyped then
        tell("untyped", untyped)
    end
    local job_id = options.type == "srun" and (options.jobid or ""):match("^%d+")
    if job_id then
        return rewrite_step(options, job_id)
    elseif not colo_given(options) then
        if pool.by_default and options.type == "sbatch" and options["test-only"] ~= "set"
            and requested_gpus(options) then
            describe_job(options)
            if options.requeue == "requeue" then
                keep_logs(options)
            end
            tell("default", "1") -- job_submit decides
        end
        return
    elseif options.type ~= "srun" and options.type ~= "sbatch" and options.type ~= "salloc" then
        io.stderr:write("colo: scrontab cannot pass --colo on, so this job gets whole GPUs; ",
            "to share, have it run `sbatch --colo`\n")
        return
    end
    describe_job(options)
    keep_logs(options)
    local wish = topology_wish(options)
    if wish then
        return tell("whole", wish)
    end
    return options.type == "srun" and rewrite_job(pool, options, untyped)
end

-- pool: as for colo.lua; mixed: colo_mixed.lua's functions, on mixed nodes
return function(pool, mixed)
    return function(options)
        local ok, fault = pcall(pre_submit, pool, mixed, options)
        if not ok then -- every submission passes through here, and must not fail because of us
            slurm.log_verbose("colo: %s", tostring(fault))
        elseif fault then
            io.stderr:write("colo: ", fault, "\n")
            return slurm.ERROR
        end
        return slurm.SUCCESS
    end
end
