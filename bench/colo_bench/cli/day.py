"""`colo bench day`."""

from pathlib import Path

import click

from colo_bench import day as bench
from slurm_colo.cli.columns import format_table
from slurm_colo.cli.common import size_mib
from slurm_colo.plan.folder import read_folder
from slurm_colo.sandbox.emulator.device import MEMORY_MIB

_FIGURES = {
    "gpu_s": "GPU-seconds used",
    "wait_s": "Mean wait in seconds",
    "took_s": "Seconds until the last job ended",
    "restarted": "Jobs restarted",
    "failed": "Jobs failed",
    "swapped": "Jobs swapped out",
}


@click.command("day")
@click.argument(
    "folder", metavar="WORKLOAD", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--day",
    type=click.IntRange(1),
    help="Which day of the workload. By default the first, or with --swap the one on which the "
    "replay gains most by swapping.",
)
@click.option("--nodes", type=click.IntRange(1, 16), default=6, help="Of four GPUs each.")
@click.option("--slurm", metavar="VERSION", help="As for `colo sandbox up`.")
@click.option(
    "--swap",
    "swap_mib",
    type=size_mib,
    metavar="SIZE",
    help="Swap into this much host memory for each GPU. No job is then restartable.",
)
def command(
    folder: Path, day: int | None, nodes: int, slurm: str | None, swap_mib: int | None
) -> None:
    """Play a shortened day of a workload on a sandbox, beside its replay."""
    whole = read_folder(folder, MEMORY_MIB)
    with bench.day_sandbox(nodes, slurm, swap_mib or 0) as (sandbox, settings):
        day = day or (bench.day_of_most_gain(whole, nodes, settings) if swap_mib else 1)
        workload = (bench.window if swap_mib else bench.shorten)(whole, day)
        click.echo(
            f"Real Slurm, {nodes * bench.NODE_GPUS} emulated GPUs. Day {day} has "
            f"{len(workload.jobs)} jobs, which take {3600 * workload.gpu_hours_alone:.0f} "
            "GPU-seconds alone."
        )
        if swap_mib:
            unswapped = bench.predict(workload, nodes, settings, swap=False)
            click.echo(f"Replayed without swapping, they take {unswapped.gpu_s:.0f}.")
        predicted = bench.predict(workload, nodes, settings)
        scores = predicted, bench.play(workload, sandbox, requeue=not swap_mib)
    rows = [["", "Replayed", "Played", "Error"]]
    for field, name in _FIGURES.items():
        replayed, played = (getattr(score, field) for score in scores)
        error = f"{replayed / played - 1:+.1%}" if played else "-"
        rows.append([name, f"{round(replayed, 1):g}", f"{round(played, 1):g}", error])
    click.echo(format_table(rows))
