"""`python -m slurm_colo` is `colo`."""

from slurm_colo.cli.main import main

main(prog_name="colo")
