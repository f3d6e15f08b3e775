"""`colo bench chaos`."""

import time
from collections import Counter

import click

from colo_bench.chaos.run import Chaos
from colo_bench.chaos.site import chaos_cluster
from slurm_colo.model import ColoError


def tally(counts: Counter[str]) -> str:
    return f"{counts.total()} ({', '.join(f'{name} {n}' for name, n in counts.most_common())})"


def say(line: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {line}", err=True)


@click.command("chaos")
@click.option("--jobs", type=click.IntRange(1), help="By default, one for every two faults.")
@click.option("--faults", type=click.IntRange(1), default=100)
@click.option("--seed", type=int, default=0)
@click.option("--slurm", metavar="VERSION", help="As for `colo sandbox up`.")
@click.option("--swap", is_flag=True, help="Turn swapping on, and kill services while jobs swap.")
def command(jobs: int | None, faults: int, seed: int, slurm: str | None, swap: bool) -> None:
    """Inject faults into a busy sandbox, and check that jobs start in time and none is harmed."""
    with chaos_cluster(slurm, swaps=swap) as cluster:
        folder = cluster.sandbox.folder
        click.echo(f"Real Slurm {cluster.release}, emulated GPUs. Logs are in {folder}/log.")
        if len(cluster.uids) == 1:
            click.echo("One user only: two need root, and a `colo` that other users can run.")
        if not cluster.preempts:
            click.echo("No preemption: that needs Debian's packages of slurmdbd and MariaDB.")
        result = Chaos(cluster, seed, say).run(jobs or faults // 2, faults)
        click.echo(f"Faults: {tally(result.faults)}\nJobs: {tally(result.endings)}")
        click.echo(f"Services killed while a job gave way: {tally(result.interrupted)}")
        if swap:
            click.echo(f"Swaps: {cluster.count_swaps()}")
        click.echo(f"Looks that found training paused: {result.pauses_seen}")
        click.echo(f"Longest wait of a job that had room: {result.longest_wait_s:.0f} s")
        click.echo(f"Not counted, with the dispatcher or slurmctld away: {result.stopped_s:.0f} s")
        for exception, excused in result.exceptions.items():
            click.echo(f"Known exception, jobs that {exception}: {len(excused)}")
        for check, found in result.violations.items():
            click.echo(f"{check}: {', '.join(sorted(found)) or 'none'}")
        if any(result.violations.values()):
            raise ColoError(f"a promise was broken; the logs stay in {folder}")
