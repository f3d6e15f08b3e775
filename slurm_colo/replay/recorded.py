"""Makes a workload of the runs that a site has recorded."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from slurm_colo.model import ColoError, Options, Run, format_size, printable
from slurm_colo.placement.profile import samples_of, with_margin
from slurm_colo.replay.workload import Job, Program, Request, Trace, Workload, resample

_STEP_S = 15.0
_SAME_START_S = 300  # a requeued job, or a reused id, starts anew later than this


def from_runs(runs: Sequence[Run], gpu_mem_mib: int) -> Workload:
    """Jobs arrive when they really started. Imported runs are history, known from the start."""
    runs = sorted(runs, key=lambda run: run.started_s)
    recorded = [run for run in runs if run.source == "watcher"]
    if not recorded:
        raise ColoError(
            "the history holds no job that ran under Slurm; "
            "let the watchers record some, or name a workload folder"
        )
    step_s = min(max(statistics.median(run.interval_s for run in recorded), 1), _STEP_S)
    jobs = [_job(parts, step_s, gpu_mem_mib, recorded[0].started_s) for parts in _by_job(recorded)]
    history = [
        (_program(run), _trace(run, step_s))
        for run in runs
        if run.source == "import" and any(sample is not None for sample in run.util_pct)
    ]
    return Workload(step_s, jobs, history)


def _by_job(runs: list[Run]) -> list[list[Run]]:
    """A job of several GPUs was recorded once on each."""
    jobs: list[list[Run]] = []
    latest: dict[tuple[int, str], list[Run]] = defaultdict(list)
    for run in runs:
        key = run.key.uid, run.job_id or run.run_id
        parts = latest[key]
        if not (parts and run.gpus > 1 and run.started_s - parts[0].started_s < _SAME_START_S):
            parts = latest[key] = []
            jobs.append(parts)
        parts.append(run)
    return jobs


def _job(parts: list[Run], step_s: float, gpu_mem_mib: int, origin_s: float) -> Job:
    run = parts[0]
    job_id = run.job_id or run.run_id
    peak_mib = max(part.peak_mem_mib or 0 for part in parts)
    if peak_mib > gpu_mem_mib:
        raise ColoError(
            f"job {printable(job_id)} used {format_size(peak_mib)} and a GPU has "
            f"{format_size(gpu_mem_mib)}; raise --gpu-mem"
        )
    options = Options(mem_mib=min(with_margin(peak_mib), gpu_mem_mib) if peak_mib else None)
    busiest = max((_trace(part, step_s) for part in parts), key=lambda trace: trace.load.sum())
    gpus = max(len(parts), run.gpus)
    return Job(Request(job_id, _program(run), run.started_s - origin_s, gpus, options), busiest)


def _program(run: Run) -> Program:
    return Program(f"{run.key.uid} {run.key.script}", run.key.arguments)


def _trace(run: Run, step_s: float) -> Trace:
    loads = samples_of(run) if run.util_pct else np.array([np.nan])
    return resample(
        np.arange(loads.size, dtype=np.float64) * run.interval_s, loads, run.duration_s, step_s
    )
