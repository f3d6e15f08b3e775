-- Written by `colo setup`, which overwrites edits. job_submit.lua loads it after its two functions.
-- The site's rules run first, on the request as the user wrote it, and their refusal stands.
-- luacheck: globals slurm_colo_hooked
if slurm_colo_hooked then
    return
end

local pool = {
    -- @pool@
}
local colo = assert(loadfile("@etc_dir@/colo.lua"))(dofile("@etc_dir@/colo_fit.lua"))(pool)
local mixed = pool.mixed and dofile("@etc_dir@/colo_mixed.lua")(pool)
local site_submit, site_modify = slurm_job_submit, slurm_job_modify

local function refusal(code)
    return tonumber(code) ~= slurm.SUCCESS and tonumber(code) -- Slurm takes all else as success
end

function slurm_job_submit(job, partitions, uid)
    if mixed and mixed.is_ticket(job) then -- the site's rules have seen the job that it stands for
        return slurm.SUCCESS
    end
    local function site_rules()
        return refusal(site_submit(job, partitions, uid))
    end
    return refusal(colo.submit(job, partitions, site_rules))
        or mixed and mixed.submit(job) or slurm.SUCCESS
end

function slurm_job_modify(change, job, partitions, uid)
    return refusal(site_modify(change, job, partitions, uid))
        or refusal(colo.modify(change, job, partitions))
        or mixed and mixed.modify(change, job) or slurm.SUCCESS
end

slurm_colo_hooked = true
