-- `colo setup` wrote this file because the site had none. Once you edit it, it is yours.
function slurm_job_submit(_job, _partitions, _uid)
    return slurm.SUCCESS
end

function slurm_job_modify(_change, _job, _partitions, _uid)
    return slurm.SUCCESS
end

pcall(dofile, "@etc_dir@/colo_submit.lua")
