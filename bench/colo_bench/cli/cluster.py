"""`colo bench cluster`."""

from pathlib import Path

import click
import msgspec

from colo_bench import cluster
from slurm_colo.plan.folder import read_folder
from slurm_colo.sandbox.releases import SUITES


@click.command("cluster")
@click.argument("workload", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=5, help="Runs, each with other jobs.")
@click.option("--seconds", type=click.IntRange(10, 3000), default=240, help="Measured in a run.")
@click.option("--at-once", type=click.IntRange(1), default=1, help="Runs side by side.")
@click.option("--slurm", type=click.Choice(list(SUITES)), default="24.11", help="Its release.")
@click.option("--json", "as_json", is_flag=True, help="Print every run as JSON.")
def command(
    workload: Path, runs: int, seconds: int, at_once: int, slurm: str, as_json: bool
) -> None:
    """Count the jobs that finish on a mixed node with 8 emulated GPUs, with and without --colo.

    The jobs' utilization and memory are drawn from WORKLOAD, a folder as for `colo plan`.
    """
    jobs = read_folder(workload, cluster.GPU_MIB)
    results: list[cluster.Run] = []
    for first in range(0, runs, at_once):
        seeds = range(runs)[first : first + at_once]
        click.echo(
            f"{first} of {runs} runs done; next in {seconds + cluster.WARM_UP_S} s", err=True
        )
        results += cluster.measure(jobs, seeds, seconds, slurm)
    if as_json:
        click.echo(msgspec.json.encode({"runs": results}))
    else:
        _print_table(results, seconds)


def _print_table(runs: list[cluster.Run], seconds: int) -> None:
    click.echo(f"Emulated GPUs; medians of {len(runs)} runs of {seconds} s.")
    titles = "finished", "failed", "wait (s)", "longest", "run (s)"
    click.echo(f"{'':<20}" + "".join(f"{title:>10}" for title in titles))
    for arm in cluster.Run.__struct_fields__:
        for kind in cluster.KINDS:
            tally = cluster.medians([getattr(run, arm)[kind] for run in runs])
            cells = (_shown(value, "g") for value in msgspec.structs.astuple(tally))
            click.echo(f"{f'{arm}, {kind}':<20}" + "".join(f"{cell:>10}" for cell in cells))
    gains = [run.gain_pct() for run in runs]
    each = ", ".join(_shown(gain, "+.0f") for gain in gains)
    click.echo(f"Change in jobs finished: {_shown(cluster.median(gains), '+.0f')}% ({each})")


def _shown(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)
