"""`colo sandbox`."""

import shlex
from pathlib import Path

import click

from slurm_colo.sandbox.lifecycle import Sandbox

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@click.group("sandbox")
def command() -> None:
    """Run a private, real Slurm cluster with emulated GPUs."""


@command.command()
@_folder
@click.option("--nodes", type=click.IntRange(1, 16), default=2, help="Pool nodes.")
@click.option("--gpus", type=click.IntRange(1, 16), default=4, help="GPUs on each node.")
def up(folder: Path, nodes: int, gpus: int) -> None:
    """Start the pool nodes and one ordinary node in DIR.

    If the sandbox is up already, restart those of its daemons that have ended.
    """
    sandbox = Sandbox(folder)
    was_up = sandbox.is_up
    sandbox.up(nodes, gpus)
    if was_up:
        click.echo("The sandbox was up already, and keeps its size. All its daemons run.")
    else:
        click.echo(
            f"The sandbox is up: {nodes} pool and 1 ordinary node, each with {gpus} emulated GPUs."
        )
    click.echo(
        f"  . {shlex.quote(str(sandbox.folder / 'env.sh'))}\n"
        "  sbatch --colo --colo-mem=5G --colo-util=30 --gres=gpu:1 "
        "--wrap 'colo emulate train --util 30 --mem 4G --seconds 60'\n"
        "  colo-status\n"
        f"  colo sandbox down {shlex.quote(str(sandbox.folder))}"
    )


@command.command()
@_folder
def down(folder: Path) -> None:
    """End every process of the sandbox in DIR. Its logs and history stay."""
    Sandbox(folder).down()
    click.echo("The sandbox is down.")
