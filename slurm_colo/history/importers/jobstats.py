"""Gives runs the series that jobstats' exporter has left in Prometheus."""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from slurm_colo.history.importers import prometheus
from slurm_colo.history.importers.source import Source
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, Run

_UTIL, _MEMORY, _JOB = "nvidia_gpu_duty_cycle", "nvidia_gpu_memory_used_bytes", "nvidia_gpu_jobId"
QUERY = f'{{__name__=~"{_UTIL}|{_MEMORY}|{_JOB}"}}'


Samples = dict[str, dict[float, list[float]]]  # by metric and time, a value for each GPU


def series_by_job(source: Source) -> dict[str, Samples]:
    """By raw job id."""
    samples: dict[str, Samples] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for metrics in prometheus.by_gpu(source, (_UTIL, _MEMORY, _JOB)):
        for at, job in metrics.get(_JOB, {}).items():
            for name in _UTIL, _MEMORY:
                if (value := _number(metrics.get(name, {}).get(at))) >= 0:
                    samples[f"{_number(job):.0f}"][name][_number(at)].append(value)
    if not samples:
        raise ColoError(f"it has no series of jobstats that name a job; query {QUERY}")
    return samples


def filled(run: Run, samples: Samples | None) -> Run:
    """With the samples from its own time. A job is as busy as its busiest GPU."""
    if not samples:
        return run
    if run.started_s:  # a requeued job has several runs, and the clocks may be in other zones
        first_s, last_s = run.started_s, run.started_s + run.duration_s
        own = {
            name: {at: each for at, each in samples[name].items() if first_s <= at <= last_s}
            for name in (_UTIL, _MEMORY)
        }
        samples = own if own[_UTIL] else samples
    if sizes := [size for each in samples[_MEMORY].values() for size in each]:
        run = replace(run, peak_mem_mib=round(max(sizes) / 2**20))
    if len(times_s := sorted(samples[_UTIL])) < 2:
        return run
    loads: list[float | None] = [min(max(samples[_UTIL][at]), 100) for at in times_s]
    return thin(replace(run, util_pct=loads, interval_s=float(np.median(np.diff(times_s)))))


def _number(text: str | None) -> float:
    try:
        return number if np.isfinite(number := float(text or "")) else -1
    except ValueError:
        return -1
