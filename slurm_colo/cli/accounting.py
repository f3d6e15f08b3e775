"""What `colo plan` and `colo history import` share in reading Slurm's accounting."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from slurm_colo.history.importers import jobstats
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError, Run, printable
from slurm_colo.slurm import sacct

series_option = click.option(
    "--series",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    metavar="FILE",
    help="With sacct's jobs: Prometheus' answer with jobstats' series. May be repeated.",
)


def read_jobs(lines: Iterable[str], series: Iterable[Path]) -> tuple[list[Run], str]:
    """The runs, and what to know of their quality."""
    runs = sacct.read_runs(lines, os.geteuid())
    detailed: set[str] = set()
    for path in series:
        try:
            found = jobstats.with_series(runs, Source.load(path))
        except ColoError as error:
            raise ColoError(printable(f"{path}: {error}")) from error
        runs |= found
        detailed |= found.keys()
    if not any(run.peak_mem_mib for run in runs.values()):
        raise ColoError(
            "sacct has no gres/gpumem for any job. Slurm gathers it from 23.02, with "
            "AutoDetect=nvml and gres/gpu in AccountingStorageTRES; list TRESUsageInAve without "
            "--allocations, or add jobstats' --series"
        )
    unknown = sum(run.peak_mem_mib is None for run in runs.values())
    note = f"{len(runs):,} GPU jobs of {len({run.key.uid for run in runs.values()}):,} user(s)."
    if coarse := len(runs) - len(detailed) - unknown:
        note += (
            f" For {coarse:,} of them sacct has only one figure of load, not a series. So bursts "
            "are unseen, and such jobs seem easier to share than they are."
        )
    note += f" {unknown:,} have no figures, and count as filling their GPUs." * bool(unknown)
    return list(runs.values()), note
