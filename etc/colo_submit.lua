-- Written by `colo setup`, which overwrites edits. job_submit.lua loads it after its two functions.
-- The site's rules run first, on the request as the user wrote it, and their refusal stands.
-- luacheck: globals slurm_colo_hooked
if slurm_colo_hooked then
    return
end

local pool = {
    -- @pool@
}
local fit, state = dofile("@etc_dir@/colo_fit.lua"), dofile("@etc_dir@/colo_state.lua")
local colo = assert(loadfile("@etc_dir@/colo.lua"))(fit, state)(pool)
local ordinary = assert(loadfile("@etc_dir@/colo_ordinary.lua"))(fit, state)(pool)
local mixed = pool.mixed and assert(loadfile("@etc_dir@/colo_mixed.lua"))(fit)(pool)
local site_submit, site_modify = slurm_job_submit, slurm_job_modify

local function refusal(code)
    return tonumber(code) ~= slurm.SUCCESS and tonumber(code) -- Slurm takes all else as success
end

function slurm_job_submit(job, partitions, uid)
    if mixed and mixed.is_ticket(job) then -- the site's rules have seen the job that it stands for
        job.admin_comment = "colo-ticket/1" -- as in slurm/tickets.py
        return slurm.SUCCESS
    end
    local function site_rules()
        return refusal(site_submit(job, partitions, uid))
    end
    return colo.submit(job, partitions, site_rules)
        or mixed and refusal(mixed.submit(job, partitions)) or ordinary.submit(job, partitions)
end

function slurm_job_modify(change, job, partitions, uid)
    return refusal(site_modify(change, job, partitions, uid))
        or colo.modify(change, job, partitions)
        or mixed and refusal(mixed.modify(change, job, partitions)) or ordinary.modify(change, job)
end

slurm_colo_hooked = true
