"""Gives runs the series that jobstats' exporter has left in Prometheus."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from slurm_colo.history.importers import prometheus
from slurm_colo.history.importers.source import Source
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, Run

_UTIL, _MEMORY, _JOB = "nvidia_gpu_duty_cycle", "nvidia_gpu_memory_used_bytes", "nvidia_gpu_jobId"
QUERY = f'{{__name__=~"{_UTIL}|{_MEMORY}|{_JOB}"}}'


def with_series(runs: Mapping[str, Run], source: Source) -> dict[str, Run]:
    """By raw job id, the runs that it has samples of. A job is as busy as its busiest GPU."""
    samples: dict[str, dict[str, dict[float, list[float]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for metrics in prometheus.by_gpu(source, (_UTIL, _MEMORY, _JOB)):
        for at, job in metrics.get(_JOB, {}).items():
            for name in _UTIL, _MEMORY:
                if (value := _number(metrics.get(name, {}).get(at))) >= 0:
                    samples[f"{_number(job):.0f}"][name][_number(at)].append(value)
    if not samples:
        raise ColoError(f"it has no series of jobstats that name a job; query {QUERY}")
    return {key: _filled(runs[key], samples[key]) for key in samples.keys() & runs.keys()}


def _filled(run: Run, samples: Mapping[str, Mapping[float, list[float]]]) -> Run:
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
