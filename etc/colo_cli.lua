-- The slurm-colo cli_filter module. cli_filter.lua shows how to call it.
--
-- A --colo job holds shards, not a GPU, so a step that asks for a GPU would be refused. This turns
-- srun's request for one GPU into one for a shard of the job's. It runs as the user, so nothing
-- relies on it for safety.

local GPU_OPTIONS = { "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket" }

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

-- Returns the GPU count, the model, and the gres with a shard in the GPU's place.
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
        end
        gres[#gres + 1] = tail and "shard:1" or item
    end
    for _, name in ipairs(GPU_OPTIONS) do
        if (options[name] or "") ~= "" then
            note(options[name], name == "gpus-per-task" and tonumber(options.ntasks) or 1)
        end
    end
    return gpus, model, table.concat(gres, ",")
end

local function rewrite_srun(pool, options)
    local in_job = os.getenv("SLURM_JOB_ID")
    if in_job and os.getenv("SLURM_JOB_PARTITION") ~= pool.partition then
        return
    elseif not in_job and not (colo_given(options) and (options.nodes or "1"):match("^1%f[%D]")) then
        return
    end
    local gpus, model, gres = read_request(options)
    if gpus ~= 1 then
        return
    end
    if gres ~= "" then
        options.gres = gres
    end
    for _, name in ipairs(GPU_OPTIONS) do
        if options[name] then
            options[name] = ""
        end
    end
    if model and not in_job then -- a pool node has its GPU model as a feature
        options.constraint = (options.constraint and options.constraint .. "&" or "") .. model
    end
end

local function pre_submit(pool, options)
    if options.type == "srun" then
        rewrite_srun(pool, options)
    end
    if options.type == "salloc" or not colo_given(options) then
        return
    end
    if options["test-only"] == "set" then
        io.stderr:write("colo: a --colo job starts once it is placed; ",
            "the start time below is only where it waits until then\n")
    end
end

-- pool: { partition = NAME }
return function(pool)
    return function(options)
        local ok, fault = pcall(pre_submit, pool, options)
        if not ok then -- every submission passes through here, and must not fail because of us
            slurm.log_verbose("colo: %s", tostring(fault))
        end
        return slurm.SUCCESS
    end
end
