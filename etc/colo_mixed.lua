-- The slurm-colo module for mixed nodes, for job_submit and cli_filter alike.
--
-- A shared GPU's Type is its number, so a request for a model such as gpu:a100:1 would match
-- nothing. This takes the model out of the request, and asks for the node feature of that name.

local TICKET = "^colo%-ticket:" -- as in slurm/tickets.py
local JOB_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }
local LIST_OPTIONS = { "gres", "tres-per-task" }
local COUNT_OPTIONS = { "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task" }

local fit = ... -- colo_fit.lua, in job_submit only

-- In a list such as "cpu=2,gres/gpu:a100=1". Returns the list and the model that it named.
local function untype(pool, list)
    local items, model = {}, nil
    for item in list:gmatch("[^,]+") do
        local prefix = item:match("^gres[:/]") or ""
        local kind, count = item:sub(#prefix + 1):match("^gpu:([^:=]+)(.*)$")
        if pool.gpu_mib[kind] then
            item, model = prefix .. "gpu" .. (count == "" and ":1" or count), kind
        end
        items[#items + 1] = item
    end
    return table.concat(items, ","), model
end

local function untype_all(pool, request, names)
    local model
    for _, name in ipairs(names) do
        local list, kind = untype(pool, request[name] or "")
        if kind then
            request[name], model = list, kind
        end
    end
    return model
end

local function with_feature(constraint, model)
    if (constraint or "") == "" then
        return model
    elseif ("&" .. constraint):sub(-#model - 1) == "&" .. model then
        return constraint
    elseif constraint:find("*", 1, true) and not constraint:find("[", 1, true) then
        constraint = "[" .. constraint .. "]" -- a count needs brackets once it has company
    end
    return constraint .. "&" .. model
end

-- Puts back the model that the cli_filter has taken out of srun's request.
local function retype(request)
    for _, entry in pairs(request.spank_job_env or {}) do
        local model = entry:match("^COLO_untyped=([%w_.-]+)$")
        for _, field in ipairs(model and JOB_FIELDS or {}) do
            if request[field] then
                request[field] = request[field]:gsub("%f[%w]gpu([:=]%d)", "gpu:" .. model .. "%1")
            end
        end
    end
end

-- Whether the job may land on a mixed node. Elsewhere its request is right as it stands.
local function may_be_mixed(pool, partitions, request, job)
    local named = fit.partitions_of(partitions, { partition = request.partition or job.partition })
    local only = (request.req_nodes or "") ~= "" and (fit.given(request.min_nodes) or 1) == 1
    for name in pairs((fit.shared_nodes(pool, named))) do
        if not only or fit.has_host(request.req_nodes, name) then
            return true
        end
    end
end

-- `job` is the job that `request` changes, or else the request itself.
local function rewrite_job(pool, partitions, request, job)
    for _, field in ipairs(JOB_FIELDS) do
        if (request[field] or ""):find("%f[%w]shard%f[%W]") then
            slurm.log_user("%s", "colo: the dispatcher assigns the shards; ask for --gres=gpu:1, "
                .. "and add --colo to share it")
            return slurm.ERROR
        end
    end
    retype(request)
    local model = may_be_mixed(pool, partitions, request, job)
        and untype_all(pool, request, JOB_FIELDS)
    if model then
        if pool.unlike[model] then -- there an untyped request could get a MIG slice, for one
            local own = request.exc_nodes or ""
            request.exc_nodes = (own == "" and "" or own .. ",") .. pool.unlike[model]
        end
        request.features = with_feature(request.features or job.features, model)
        if request.prefer then -- Slurm tries these features in place of the others
            request.prefer = with_feature(request.prefer, model)
        end
    end
    return slurm.SUCCESS
end

-- A step's request never reaches job_submit. Returns the model that it named.
local function rewrite_srun(pool, options)
    local model = untype_all(pool, options, LIST_OPTIONS)
    for _, name in ipairs(COUNT_OPTIONS) do
        local list, kind = untype(pool, "gpu:" .. (options[name] or ""))
        if kind then
            options[name], model = list:sub(#"gpu:" + 1), kind
        end
    end
    return model
end

-- pool: as for colo.lua
return function(pool)
    return {
        -- Slurm has dropped the priority by now, unless an operator gave it.
        is_ticket = function(job)
            return job.priority ~= slurm.NO_VAL and job.priority > 0
                and (job.name or ""):find(TICKET) ~= nil
        end,
        submit = function(job, partitions)
            return rewrite_job(pool, partitions, job, job)
        end,
        modify = function(change, job, partitions)
            return rewrite_job(pool, partitions, change, job)
        end,
        untype = function(options)
            return options.type == "srun" and rewrite_srun(pool, options)
        end,
    }
end
