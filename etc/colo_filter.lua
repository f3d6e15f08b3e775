-- Written by `colo setup`, which overwrites edits. cli_filter.lua loads it after its functions.
-- The site's rules run first, and their refusal stands.
-- luacheck: globals slurm_cli_pre_submit
local pool = {
    -- @pool@
}
local mixed = pool.mixed and dofile("@etc_dir@/colo_mixed.lua")(pool)
local pre_submit = dofile("@etc_dir@/colo_cli.lua")(pool, mixed)
local site_pre_submit = slurm_cli_pre_submit

function slurm_cli_pre_submit(options, offset)
    local code = tonumber((site_pre_submit(options, offset)))
    if code and code ~= slurm.SUCCESS then
        return code
    end
    return pre_submit(options)
end
