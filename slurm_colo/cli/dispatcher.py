"""`colo dispatcher`."""

import click

from slurm_colo.cli.common import raise_file_limit
from slurm_colo.config import load_settings
from slurm_colo.daemon.systemd import serve
from slurm_colo.dispatcher.service import DispatcherService
from slurm_colo.slurm.native import connect


@click.command("dispatcher")
def command() -> None:
    """Run the service that places jobs and keeps the history."""
    raise_file_limit()  # or callers could leave none with which to run scontrol
    serve(lambda: DispatcherService(load_settings(), connect()).run())
