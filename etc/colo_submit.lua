-- Written by `colo setup`, which overwrites edits. job_submit.lua loads it after its two functions.
-- The site's rules run first, on the request as the user wrote it, and their refusal stands.
-- luacheck: globals slurm_colo_hooked
if slurm_colo_hooked then
    return
end

local colo = dofile("@etc_dir@/colo.lua")({
    -- @pool@
})
local site_submit, site_modify = slurm_job_submit, slurm_job_modify

local function refusal(code)
    return tonumber(code) ~= slurm.SUCCESS and tonumber(code) -- Slurm takes all else as success
end

function slurm_job_submit(job, partitions, uid)
    return refusal(site_submit(job, partitions, uid)) or colo.submit(job)
end

function slurm_job_modify(change, job, partitions, uid)
    return refusal(site_modify(change, job, partitions, uid)) or colo.modify(change, job)
end

slurm_colo_hooked = true
