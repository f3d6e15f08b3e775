-- A site that has its own job_submit.lua ends each of its two functions with these calls.
local colo = dofile("@etc_dir@/colo.lua")({
    partition = "@partition@",
    gpu_mib = { a100 = 81920 }, -- the pool's GPU models, named as its nodes' features
})

function slurm_job_submit(job, _partitions, _uid)
    return colo.submit(job)
end

function slurm_job_modify(change, job, _partitions, _uid)
    return colo.modify(change, job)
end
