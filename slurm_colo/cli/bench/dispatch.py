"""`colo bench dispatch`."""

import subprocess
import sys

import click

from slurm_colo.lab.sandbox.lifecycle import temporary_sandbox
from slurm_colo.model import ColoError


@click.command("dispatch")
@click.option("--parked", type=click.IntRange(4, 9000), default=5000, help="The most parked jobs.")
@click.option("--watchers", type=click.IntRange(4), default=800, help="The most simulated nodes.")
def command(parked: int, watchers: int) -> None:
    """Measure the dispatcher under growing load, on a sandbox."""
    click.echo("Real Slurm, emulated GPUs, simulated watchers. Times are medians.")
    with temporary_sandbox(pool_nodes=8, gpus=1) as sandbox:
        body = sys.executable, "-m", "slurm_colo.lab.bench.dispatch", str(sandbox.folder)
        argv = sandbox.command(*body, str(parked), str(watchers))
        if subprocess.run(argv, cwd=sandbox.folder).returncode:
            raise ColoError(f"the benchmark failed; see the logs in {sandbox.folder}")
