"""`colo watcher`."""

import socket

import click

from slurm_colo.cli.common import node_option, raise_file_limit
from slurm_colo.config import load_settings
from slurm_colo.daemon.systemd import serve
from slurm_colo.watcher.service import Watcher


@click.command("watcher")
@node_option
def command(node: str | None) -> None:
    """Run a node's service: MPS, recording and SLO control."""
    raise_file_limit()  # each paused process takes several
    serve(lambda: Watcher(load_settings(), node or socket.gethostname().partition(".")[0]).run())
