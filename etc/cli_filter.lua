-- `colo setup` wrote this file because the site had none. Once you edit it, it is yours.
function slurm_cli_setup_defaults(_options, _early)
    return slurm.SUCCESS
end

function slurm_cli_pre_submit(_options, _offset)
    return slurm.SUCCESS
end

function slurm_cli_post_submit(_offset, _job_id, _step_id)
    return slurm.SUCCESS
end

pcall(dofile, "@etc_dir@/colo_filter.lua")
