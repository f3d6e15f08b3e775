"""`colo sandbox`."""

import shlex
from pathlib import Path

import click

from slurm_colo.model import parse_size_mib
from slurm_colo.sandbox.accounting import AccountedSite
from slurm_colo.sandbox.lifecycle import Sandbox
from slurm_colo.sandbox.releases import SUITES
from slurm_colo.sandbox.site import Site

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@click.group("sandbox")
def command() -> None:
    """Run a private, real Slurm cluster with emulated GPUs."""


@command.command()
@_folder
@click.option("--nodes", type=click.IntRange(1, 16), default=2, help="Pool or mixed nodes.")
@click.option("--gpus", type=click.IntRange(1, 16), default=4, help="GPUs on each node.")
@click.option(
    "--slurm",
    type=click.Choice(list(SUITES)),
    help="Unpack this release from Debian, rather than use the system's.",
)
@click.option(
    "--mixed", is_flag=True, help="Run both kinds of job on every node (Slurm 24.11 or later)."
)
@click.option(
    "--lend/--no-lend", default=True, help="Lend the memory that running jobs do not use."
)
@click.option("--preload", is_flag=True, help="Turn the preload on.")
@click.option("--swap", metavar="SIZE", help="Swap to this much host memory for each GPU.")
@click.option("--accounting", is_flag=True, help="Run slurmdbd too, from Debian's packages.")
@click.option(
    "--amend",
    metavar="COMMAND",
    default="",
    help="Run this shell command in DIR/etc before `colo setup`, to rehearse your configuration.",
)
def up(
    folder: Path,
    nodes: int,
    gpus: int,
    slurm: str | None,
    mixed: bool,
    lend: bool,
    preload: bool,
    swap: str | None,
    accounting: bool,
    amend: str,
) -> None:
    """Start the pool nodes and one ordinary node in DIR, or else mixed nodes.

    If the sandbox is up already, restart those of its daemons that have ended.
    """
    sandbox = Sandbox(folder)
    was_up = sandbox.is_up
    sandbox.up(
        nodes,
        gpus,
        slurm=slurm,
        mixed=mixed,
        lend=lend,
        preload=preload,
        swap_mib=parse_size_mib(swap) if swap else 0,
        site=AccountedSite if accounting else Site,
        amendment=amend,
    )
    if was_up:
        click.echo(
            "The sandbox was up already, and keeps its nodes and Slurm. All its daemons run."
        )
    else:
        kinds = f"mixed node{'s' * (nodes > 1)}" if mixed else "pool and 1 ordinary node"
        click.echo(f"The sandbox is up: {nodes} {kinds}, each with {gpus} emulated GPUs.")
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
