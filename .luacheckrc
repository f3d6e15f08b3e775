std = "min"
read_globals = { "slurm" }
globals = { "slurm_job_submit", "slurm_job_modify" }
max_line_length = 100
ignore = { "212/_.*" } -- unused arguments that Slurm passes
