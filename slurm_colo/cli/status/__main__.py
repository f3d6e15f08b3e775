from slurm_colo.cli.status import command

command(prog_name="colo-status")
