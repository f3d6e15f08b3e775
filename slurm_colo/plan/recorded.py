"""Makes a workload of the runs that a site has recorded."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from slurm_colo.history.series import known_mean
from slurm_colo.model import ColoError, Options, Run, format_size, printable
from slurm_colo.placement.profile import samples_of, with_margin
from slurm_colo.plan.workload import (
    MOST_JOB_GPUS,
    MOST_STEPS,
    Job,
    Program,
    Request,
    Trace,
    Workload,
    resample,
)
from slurm_colo.slurm.identity import INTERACTIVE, model_of

_STEP_S, _ACCOUNTING_STEP_S = 15.0, 120.0


def from_accounting(runs: Sequence[Run], gpu_mem_mib: int) -> Workload:
    """Weeks of a whole site, with little to see in each job, take longer steps."""
    if not all(run.started_s for run in runs):
        raise ColoError("a plan needs each job's start; add Start to sacct's --format")
    jobs = [replace(run, source="watcher") for run in runs]
    return from_runs(jobs, gpu_mem_mib, _ACCOUNTING_STEP_S)


def from_runs(runs: Sequence[Run], gpu_mem_mib: int, most_step_s: float = _STEP_S) -> Workload:
    """Jobs arrive when they really started. Imported runs are history, known from the start."""
    runs = sorted(runs, key=lambda run: run.started_s)
    recorded = [run for run in runs if run.source == "watcher"]
    if not recorded:
        raise ColoError(
            "the history holds no job that ran under Slurm; "
            "let the watchers record some, or name a workload folder"
        )
    step_s = min(max(statistics.median(run.interval_s for run in recorded), 1), most_step_s)
    usual_pct, origin_s = _usual_loads(runs), recorded[0].started_s
    jobs = [_job(_filled_in(run, usual_pct), step_s, gpu_mem_mib, origin_s) for run in recorded]
    history = [
        (_program(run), _trace(run, step_s))
        for run in runs
        if run.source == "import" and _is_measured(run)
    ]
    return Workload(step_s, jobs, history, names_arguments=True)


def _is_measured(run: Run) -> bool:
    return any(sample is not None for sample in run.util_pct)


def _usual_loads(runs: Sequence[Run]) -> dict[Program | str, float]:
    """Mean utilization by program, and under its bare name with any arguments."""
    means: dict[Program | str, list[float]] = defaultdict(list)
    for run in runs:
        if (mean := known_mean(run.util_pct)) is not None:
            program = _program(run)
            means[program].append(mean)
            means[program.name].append(mean)
    return {key: statistics.fmean(values) for key, values in means.items()}


def _filled_in(run: Run, usual_pct: Mapping[Program | str, float]) -> Run:
    """A run that shared throughout has no load of its own, so it gets its program's."""
    if _is_measured(run):
        return run
    program = _program(run)
    return replace(run, util_pct=[usual_pct.get(program, usual_pct.get(program.name))])


def _job(run: Run, step_s: float, gpu_mem_mib: int, origin_s: float) -> Job:
    job_id, peak_mib = run.job_id or run.run_id, run.peak_mem_mib or 0
    if peak_mib > gpu_mem_mib:
        raise ColoError(
            f"job {printable(job_id)} used {format_size(peak_mib)} and a GPU has "
            f"{format_size(gpu_mem_mib)}; raise --gpu-mem"
        )
    if not 1 <= run.gpus <= MOST_JOB_GPUS:
        raise ColoError(
            f"job {printable(job_id)} has {run.gpus:,} GPUs, and a plan takes 1 to "
            f"{MOST_JOB_GPUS:,} a job; remove that run"
        )
    known = run.peak_mem_mib is not None
    options = Options(mem_mib=min(with_margin(peak_mib), gpu_mem_mib) if known else None)
    interactive = run.key.script.startswith(INTERACTIVE)
    request = Request(
        job_id,
        _program(run),
        run.started_s - origin_s,
        run.gpus,
        options,
        str(run.key.uid),
        interactive,
    )
    return Job(request, _trace(run, step_s))


def _program(run: Run) -> Program:
    key = run.key
    return Program(f"{key.uid} {key.script} {model_of(key.arguments)}".strip(), key.arguments)


def _trace(run: Run, step_s: float) -> Trace:
    if run.duration_s > MOST_STEPS * step_s:
        raise ColoError(
            f"run {printable(run.run_id)} lasts {run.duration_s:,.0f} s, and a plan takes at most "
            f"{MOST_STEPS:,} steps of {step_s:g} s; remove that run"
        )
    loads = samples_of(run) if run.util_pct else np.array([np.nan])
    times_s = np.arange(loads.size, dtype=np.float64) * run.interval_s
    memory_mib = np.full(loads.size, run.peak_mem_mib, np.float64)  # only the peak is recorded
    return resample(times_s, loads, run.duration_s, step_s, memory_mib)
