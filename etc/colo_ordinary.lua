-- The slurm-colo job_submit module for jobs that do not share. It leaves them alone, but for two
-- things that Slurm cannot know: which nodes are set aside, and which GPUs are shared.

local GPU_FIELDS = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }
local CHECK_S = 15 -- the dispatcher looks at the job within a tick
local MARK = " colo-waits: its owner's GPU limit is being checked" -- as in slurm/request.py

local fit, state = ...

local function names_gpus(job)
    for _, field in ipairs(GPU_FIELDS) do
        for item in (job[field] or ""):gmatch("[^,]+") do
            if (item:gsub("^gres[:/]", "") .. ":"):find("^gpu[:=]") and not item:find("[:=]0$") then
                return true
            end
        end
    end
    return fit.given(job.ntasks_per_tres) ~= nil
end

-- A job that has a node to itself has all of its GPUs.
local function takes_gpus(job, partitions)
    local takes = names_gpus(job) or job.shared == slurm.JOB_SHARED_NONE
        or (job.tres_per_node or ""):find("%f[%w]shard%f[%W]")
    for _, partition in pairs(partitions) do
        takes = takes or partition.max_share == 0
    end
    return takes
end

local function exclude(pool, job)
    local own = job.exc_nodes or ""
    if not own:find(pool.hosts, 1, true) then
        job.exc_nodes = own == "" and pool.hosts or own .. "," .. pool.hosts
    end
end

local function names_shared_node(pool, job)
    for name in pairs((job.req_nodes or "") ~= "" and pool.nodes or {}) do
        if fit.has_host(job.req_nodes, name) then
            return true
        end
    end
end

-- A pool's nodes stay in their partitions. Slurm before 24.11 would hand one of their GPUs to this
-- job while it has tenants. A job without GPUs may go there if it has nowhere else.
local function keep_off_pool(pool, partitions, job)
    local shared, others = fit.shared_nodes(pool, partitions)
    local confined = next(shared) and (not others or names_shared_node(pool, job))
    local gpus = takes_gpus(job, partitions)
    if gpus and confined then
        slurm.log_user("%s", "colo: the GPUs of " .. pool.hosts .. " are only for --colo jobs "
            .. "that can share; add --colo, or choose other nodes")
        return slurm.ERROR
    elseif gpus or next(shared) and not confined then
        exclude(pool, job)
    end
    return slurm.SUCCESS
end

-- Slurm does not count shared GPUs against a limit on gres/gpu. While the job's owner has some
-- under such a limit, the job must not start before scheduler/deferral.py has counted them.
local function await_check(pool, job)
    local limits = state.read_limits(pool.state_dir)
    if (limits["shares all"] or limits[string.format("shares user %.0f", job.user_id)]
            or limits["shares account " .. (job.account or job.default_account or "")])
        and job.begin_time < os.time() + CHECK_S and not fit.given(job.immediate)
        and job.het_job_offset == slurm.NO_VAL then
        if job.begin_time <= os.time() then -- or the dispatcher would lift the user's own too
            job.admin_comment = (job.admin_comment or "") .. MARK
        end
        job.begin_time = os.time() + CHECK_S
    end
end

-- pool: as for colo.lua
return function(pool)
    return {
        submit = function(job, partitions)
            partitions = fit.partitions_of(partitions, job)
            if names_gpus(job) then
                await_check(pool, job)
            end
            if pool.mixed and not partitions[pool.partition] then
                return slurm.SUCCESS
            end
            return keep_off_pool(pool, partitions, job)
        end,
        -- Slurm does not show us what the job excludes now, so its own list stays if it may.
        modify = function(change, job)
            if fit.given(change.begin_time) and change.begin_time < os.time() + CHECK_S
                and (job.admin_comment or ""):find(" colo-waits: ", 1, true) then
                change.begin_time = os.time() + CHECK_S
            end
            local gains = takes_gpus(change, {}) and not names_gpus(job)
            if not pool.mixed and (change.exc_nodes or gains) then
                exclude(pool, change)
            end
            return slurm.SUCCESS
        end,
    }
end
