-- The slurm-colo cli_filter module. cli_filter.lua shows how to call it.
--
-- A --colo job holds shards, not a GPU, so a step that asks for a GPU would be refused. This turns
-- srun's request for GPUs into one for the job's shards. It runs as the user, so nothing
-- relies on it for safety.

local GPU_OPTIONS = { "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket" }
local PER_GPU_OPTIONS = { -- and what to write instead
    { "mem-per-gpu", "mem" }, { "cpus-per-gpu", "cpus-per-task" }, { "ntasks-per-gpu", "ntasks" },
}

local function colo_given(options)
    local ours = (options.spank or {}).colo
    return ours and ours.colo ~= nil
end

-- Of "2", "a100:2" or "a100".
local function count_and_model(text)
    local model, count = text:match("^(.-):?(%d*)$")
    if count ~= "" and model ~= "" and text:sub(#model + 1, #model + 1) ~= ":" then
        return 1, text -- the digits end the model's name
    end
    return tonumber(count) or 1, model ~= "" and model or nil
end

-- Returns the GPU count, the model, and the other gres.
local function read_request(options)
    local gpus, model, gres = 0, nil, {}
    local function note(text, times)
        local count, kind = count_and_model(text)
        gpus, model = math.max(gpus, count * times), kind or model
    end
    for item in (options.gres or ""):gmatch("[^,]+") do
        item = item:gsub("^gres[:/]", "")
        local tail = item == "gpu" and "" or item:match("^gpu:(.*)$")
        if tail then
            note(tail, 1)
        else
            gres[#gres + 1] = item
        end
    end
    for _, name in ipairs(GPU_OPTIONS) do
        if (options[name] or "") ~= "" then
            note(options[name], name == "gpus-per-task" and tonumber(options.ntasks) or 1)
        end
    end
    return gpus, model, gres
end

-- The shards that stand for so many of the job's GPUs; nil if it has fewer.
local function shards_for(gpus)
    local numbers = {}
    for number in (os.getenv("SLURM_JOB_GPUS") or ""):gmatch("%d+") do
        numbers[#numbers + 1] = number
    end
    local held = tonumber(os.getenv("SLURM_SHARDS_ON_NODE") or "")
    if #numbers < 2 or not held then
        return gpus == 1 and "shard:1" or nil
    elseif gpus == 1 then -- all that the job has of one GPU, so that the next step gets another
        return string.format("shard:%.0f", held / #numbers)
    end
    local items = {}
    for index = 1, math.min(gpus, #numbers) do
        items[index] = string.format("shard:g%s:%.0f", numbers[index], held / #numbers)
    end
    return gpus <= #numbers and table.concat(items, ",") or nil
end

local function pass_binding(options)
    local per_task, bind = options["gpus-per-task"], options["gpu-bind"] or ""
    local count = per_task and count_and_model(per_task)
        or bind:match("per_task:(%d+)") or (bind:find("single") or bind:find("closest")) and 1
    if count and options.export ~= "NONE" then
        options.export = (options.export or "ALL") .. ",COLO_STEP_GPUS_PER_TASK=" .. count
    end
end

-- Slurm 22.05 crashes a task that holds shards under a binding such as "none", or the one that an
-- emptied --gpus-per-task implies. This one it passes over.
local function make_binding_harmless(options)
    if options["gpus-per-task"] or options["gpu-bind"] then
        options["gpu-bind"] = "per_task:1"
    end
end

local function rewrite_srun(pool, options)
    local in_job = os.getenv("SLURM_JOB_ID")
    if in_job and os.getenv("SLURM_JOB_PARTITION") ~= pool.partition then
        return
    elseif not (in_job or colo_given(options) and (options.nodes or "1"):match("^1%f[%D]")) then
        return
    end
    local gpus, model, gres = read_request(options)
    if in_job then
        pass_binding(options)
    end
    if in_job or gpus == 1 then
        make_binding_harmless(options)
    end
    local shards = in_job and gpus > 0 and shards_for(gpus) or gpus == 1 and "shard:1"
    if not shards then
        return
    end
    -- Slurm lets a filter change these but not remove them, and refuses them without a GPU.
    for _, pair in ipairs(PER_GPU_OPTIONS) do
        local number = tonumber((options[pair[1]] or ""):match("^%d+") or "") or 0
        if number > 0 and number < slurm.NO_VAL16 - 1 then
            return string.format("under --colo, srun cannot take --%s; write --%s, "
                .. "or give the option to sbatch or salloc", pair[1], pair[2])
        end
    end
    gres[#gres + 1] = shards
    options.gres = table.concat(gres, ",")
    for _, name in ipairs(GPU_OPTIONS) do
        if options[name] then
            options[name] = ""
        end
    end
    if model and not in_job then -- a pool node has its GPU model as a feature
        options.constraint = (options.constraint and options.constraint .. "&" or "") .. model
    end
end

-- Returns the reason, if the request must be refused.
local function pre_submit(pool, options)
    if colo_given(options) and options["test-only"] == "set" then
        io.stderr:write("colo: a --colo job starts once it is placed; ",
            "the start time below is only where it waits until then\n")
    end
    return options.type == "srun" and rewrite_srun(pool, options)
end

-- pool: { partition = NAME }
return function(pool)
    return function(options)
        local ok, fault = pcall(pre_submit, pool, options)
        if not ok then -- every submission passes through here, and must not fail because of us
            slurm.log_verbose("colo: %s", tostring(fault))
        elseif fault then
            io.stderr:write("colo: ", fault, "\n")
            return slurm.ERROR
        end
        return slurm.SUCCESS
    end
end
