"""What `colo plan` and `colo history import` share in reading Slurm's accounting."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import click
from msgspec.structs import replace

from slurm_colo.history.importers import jobstats
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError, printable
from slurm_colo.slurm import sacct

series_option = click.option(
    "--series",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    metavar="FILE",
    help="With sacct's jobs: Prometheus' answer with jobstats' series. May be repeated.",
)


def read_jobs(lines: Iterable[str], series: Iterable[Path]) -> tuple[list[sacct.Accounted], str]:
    """The jobs, and what to know of their quality. A run with one sample has only its peak load."""
    jobs, left_out = sacct.read(lines, os.geteuid())
    measured = {job.gpu_type for job in jobs if job.run.util_pct[0]}
    for at, job in enumerate(jobs):
        if job.gpu_type not in measured:  # Slurm cannot read the load of these GPUs
            jobs[at] = job._replace(run=replace(job.run, util_pct=[None]))
    for path in series:
        try:
            detailed = jobstats.series_by_job(Source.load(path))
        except ColoError as error:
            raise ColoError(printable(f"{path}: {error}")) from error
        jobs = [
            job._replace(run=jobstats.filled(job.run, detailed.get(job.raw_id))) for job in jobs
        ]
    if not any(job.run.peak_mem_mib for job in jobs):
        raise ColoError(
            "sacct has no gres/gpumem for any job, or only zeros. Slurm gathers it from 23.02, "
            "with AutoDetect=nvml and gres/gpu in AccountingStorageTRES; list TRESUsageInAve "
            "without --allocations, or add jobstats' --series"
        )
    return jobs, _note(jobs, left_out)


def _note(jobs: list[sacct.Accounted], left_out: Counter[str]) -> str:
    runs = [job.run for job in jobs]
    note = f"{len(runs):,} GPU jobs of {len({run.key.uid for run in runs}):,} user(s)."
    if peaks := sum(len(run.util_pct) == 1 and None not in run.util_pct for run in runs):
        note += (
            f" For {peaks:,} of them sacct has only the peak load, and they count as that busy "
            "throughout."
        )
    if unknown := sum(run.peak_mem_mib is None or run.util_pct == [None] for run in runs):
        note += (
            f" {unknown:,} have no figures or only zeros, which Slurm also writes where it cannot "
            "measure, as on MIG. They count as filling their GPUs."
        )
    return note + "".join(f" Left out: {n:,} {printable(why)}." for why, n in left_out.items())
