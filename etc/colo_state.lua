-- The slurm-colo module for what job_submit and the dispatcher tell each other through files.
-- Both run as SlurmUser, and no other user can enter the folder.

local MAX_ARGUMENTS = 1000

-- Slurm shows a job's arguments to nobody, and they may hold a secret. The history is keyed by
-- them, so dispatcher/arguments.py reads this file. Returns its name.
local function save_arguments(folder, job)
    local text = job.argv and table.concat(job.argv, " ", 1, job.argc - 1) or ""
    local random = text ~= "" and io.open("/dev/urandom", "rb")
    if not random then
        return
    end
    local name = random:read(8):gsub(".", function(c) return string.format("%02x", c:byte()) end)
    local file = io.open(folder .. "/arguments/" .. name, "wb")
    random:close()
    if file then
        file:write(text:sub(1, MAX_ARGUMENTS))
        file:close()
    end
    return name
end

-- What dispatcher/limits.py has lately said of the site's GPU limits, as numbers by key.
local function read_limits(folder)
    local file, limits = io.open(folder .. "/limits"), {}
    if file then
        for key, number in file:read("*a"):gmatch("([^\n]+) (%d+)\n") do
            limits[key] = tonumber(number)
        end
        file:close()
    end
    return (limits["until"] or 0) > os.time() and limits or {}
end

return { save_arguments = save_arguments, read_limits = read_limits }
