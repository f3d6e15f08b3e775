"""`colo bench chaos`."""

import sys
from collections import Counter

import click

from slurm_colo.lab.bench.chaos import Chaos
from slurm_colo.lab.sandbox.lifecycle import temporary_sandbox
from slurm_colo.model import ColoError


def _tally(counts: Counter[str]) -> str:
    return f"{counts.total()} ({', '.join(f'{name} {n}' for name, n in counts.most_common())})"


@click.command("chaos")
@click.option("--jobs", type=click.IntRange(1), default=500)
@click.option("--faults", type=click.IntRange(1), default=100)
@click.option("--seed", type=int, default=0)
@click.option("--slurm", metavar="VERSION", help="As for `colo sandbox up`.")
def command(jobs: int, faults: int, seed: int, slurm: str | None) -> None:
    """Inject faults into a busy sandbox, and check that none does lasting harm."""
    with temporary_sandbox(slurm=slurm) as sandbox:
        with click.progressbar(length=faults, label="Faults", file=sys.stderr) as bar:
            result = Chaos(sandbox, seed).run(jobs, faults, lambda: bar.update(1))
        click.echo(f"Real Slurm, emulated GPUs.\nFaults: {_tally(result.faults)}")
        click.echo(f"Jobs: {_tally(result.endings)}")
        click.echo(f"Looks that found training paused: {result.pauses_seen}")
        for check, found in result.violations.items():
            click.echo(f"{check}: {', '.join(sorted(found)) or 'none'}")
        if any(result.violations.values()):
            raise ColoError(f"a promise was broken; the logs stay in {sandbox.folder}")
