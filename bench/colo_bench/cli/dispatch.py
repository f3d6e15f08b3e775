"""`colo bench dispatch`."""

import subprocess
import sys

import click

from colo_bench.dispatch import MOST_JOBS, PARTS, RoomySite
from slurm_colo.model import ColoError
from slurm_colo.sandbox.lifecycle import temporary_sandbox


@click.command("dispatch")
@click.option(
    "--parked", type=click.IntRange(4, MOST_JOBS), default=5000, help="The most parked jobs."
)
@click.option(
    "--ready",
    type=click.IntRange(2, MOST_JOBS),
    default=10_000,
    help="Jobs that become ready together.",
)
@click.option("--watchers", type=click.IntRange(4), default=800, help="The most simulated nodes.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run this part. Repeatable.")
def command(parked: int, ready: int, watchers: int, only: tuple[str, ...]) -> None:
    """Measure the dispatcher under growing load, on a sandbox."""
    click.echo("Real Slurm, emulated GPUs, simulated watchers.")
    with temporary_sandbox(pool_nodes=8, gpus=1, site=RoomySite) as sandbox:
        body = sys.executable, "-m", "colo_bench.dispatch", str(sandbox.folder)
        argv = sandbox.command(
            *body,
            str(parked),
            str(ready),
            str(watchers),
            *(part for part in PARTS if part in only or not only),
        )
        if subprocess.run(argv, cwd=sandbox.folder).returncode:
            raise ColoError(f"the benchmark failed; see the logs in {sandbox.folder}")
