std = "min"
read_globals = { "slurm" }
globals = {
    "slurm_job_submit", "slurm_job_modify",
    "slurm_cli_pre_submit", "slurm_cli_setup_defaults", "slurm_cli_post_submit",
}
max_line_length = 100
ignore = { "212/_.*" } -- unused arguments that Slurm passes
