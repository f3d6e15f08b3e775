"""`colo bench day`."""

from pathlib import Path

import click

from colo_bench import day as bench
from slurm_colo.cli.columns import format_table
from slurm_colo.plan.folder import read_folder
from slurm_colo.sandbox.emulator.device import MEMORY_MIB

_FIGURES = {
    "gpu_s": "GPU-seconds used",
    "wait_s": "Mean wait in seconds",
    "restarted": "Jobs restarted",
    "failed": "Jobs failed",
}


@click.command("day")
@click.argument(
    "folder", metavar="WORKLOAD", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--day", type=click.IntRange(1), default=1, help="Which day of the workload.")
@click.option("--nodes", type=click.IntRange(1, 16), default=6, help="Of four GPUs each.")
@click.option("--slurm", metavar="VERSION", help="As for `colo sandbox up`.")
def command(folder: Path, day: int, nodes: int, slurm: str | None) -> None:
    """Play a day of a workload on a sandbox, a step in a second, beside its replay."""
    workload = bench.shorten(read_folder(folder, MEMORY_MIB), day)
    click.echo(
        f"Real Slurm, {nodes * bench.NODE_GPUS} emulated GPUs. {len(workload.jobs)} jobs, "
        f"which take {3600 * workload.gpu_hours_alone:.0f} GPU-seconds alone."
    )
    scores = bench.compare(workload, nodes, slurm)
    rows = [["", "Replayed", "Played", "Error"]]
    for field, name in _FIGURES.items():
        replayed, played = (getattr(score, field) for score in scores)
        error = f"{replayed / played - 1:+.1%}" if played else "-"
        rows.append([name, f"{round(replayed, 1):g}", f"{round(played, 1):g}", error])
    click.echo(format_table(rows))
