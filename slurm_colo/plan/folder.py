"""Reads a workload folder: runs.csv, jobs.csv and history.csv, each of which may be gzipped."""

import math
import unicodedata
from collections import defaultdict
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from slurm_colo.model import ColoError, Options, format_size
from slurm_colo.plan import serving_columns
from slurm_colo.plan.workload import (
    MOST_JOB_GPUS,
    Job,
    Program,
    Request,
    Trace,
    Workload,
    resample,
)
from slurm_colo.tables.table import Table

_DEFAULT_STEP_S = 15.0
_LATEST_S = 1e10  # Unix times in seconds are fine; in milliseconds they are a mistake
_MOST_MIB = 2**31
_SAME_MEMORY = 1.05
_SPARSEST = 100  # steps for each sample of a run


def read_folder(folder: Path, gpu_mem_mib: int) -> Workload:
    runs, jobs, history = find_files(folder)
    if not (runs and jobs):
        raise ColoError(
            f"{folder} has no {'jobs' if runs else 'runs'}.csv; "
            "a workload folder holds runs.csv and jobs.csv (see docs/reference/plan.md)"
        )
    step_s, traces, peaks_mib = _read_runs(runs)
    read, names_arguments, understated = _read_jobs(jobs, traces, peaks_mib, gpu_mem_mib)
    earlier = _read_history(history, traces, peaks_mib) if history else []
    note = (
        f"{understated:,} job(s) have less gpu_mem_mib in jobs.csv than their run has in runs.csv. "
        "The larger counts."
    )
    return Workload(step_s, read, earlier, names_arguments, [note] * bool(understated))


def find_files(folder: Path) -> list[Path | None]:
    """The runs, the jobs and the history."""
    files = []
    for name in "runs", "jobs", "history":
        found = [path for end in (".csv", ".csv.gz") if (path := folder / f"{name}{end}").exists()]
        files.append(found[0] if found else None)
    return files


def _read_runs(path: Path) -> tuple[float, dict[str, Trace], dict[str, float]]:
    table = Table(path, ["run", "time_s", "gpu_util_pct", "gpu_mem_mib"])
    peaks_mib: dict[str, float] = defaultdict(float)
    samples: dict[str, dict[float, tuple[float, float]]] = defaultdict(dict)
    remembered = lru_cache(maxsize=2**14)  # most cells repeat
    read_time = remembered(lambda text: table.number("time_s", text, 0, _LATEST_S))
    read_util = remembered(lambda text: table.number_or_nan("gpu_util_pct", text, 0, 100))
    read_memory = remembered(lambda text: table.number_or_nan("gpu_mem_mib", text, 0, _MOST_MIB))
    for run, time_text, util_text, memory_text in table:
        time_s = read_time(time_text)
        if time_s in samples[run]:
            raise table.fault(f"run {run!r} has two samples at {time_text} s", "remove one")
        _, memory_mib = samples[run][time_s] = read_util(util_text), read_memory(memory_text)
        if memory_mib > peaks_mib[run]:
            peaks_mib[run] = memory_mib
    if not samples:
        raise table.fault("there are no samples", "add a line for each sample of each run")

    series = {}
    for run, each in samples.items():
        values = np.fromiter(chain.from_iterable(each.values()), float).reshape(-1, 2)
        order = (times_s := np.fromiter(each, float)).argsort()
        series[run] = times_s[order], *values[order].T
    gaps_s = np.concatenate([np.diff(times_s) for times_s, _, _ in series.values()])
    step_s = max(round(float(np.median(gaps_s)), 3), 0.001) if gaps_s.size else _DEFAULT_STEP_S
    traces = {}
    for run, (times_s, utils_pct, sizes_mib) in series.items():
        end_s = times_s[-1] - times_s[0] + step_s
        if end_s > _SPARSEST * step_s * times_s.size:
            raise ColoError(
                f"{path}: run {run!r} has {times_s.size} samples over {end_s:.0f} s, while most "
                f"samples are {step_s:g} s apart; check its time_s"
            )
        traces[run] = resample(times_s - times_s[0], utils_pct / 100, end_s, step_s, sizes_mib)
    return step_s, traces, peaks_mib


def _program(table: Table, name: str, arguments: str, memory_mib: float | None) -> Program:
    """Where the files give no arguments, memory use is what tells a program's set-ups apart."""
    if not name:
        raise table.fault("name is empty", "write the name of the program that ran")
    name = unicodedata.normalize("NFKC", name)  # a pasted name may have no-break spaces
    if arguments:
        return Program(name, arguments)
    return Program(name, str(round(math.log(memory_mib, _SAME_MEMORY))) if memory_mib else "")


def _read_history(
    path: Path, traces: dict[str, Trace], peaks_mib: dict[str, float]
) -> list[tuple[Program, Trace]]:
    table = Table(path, ["name", "run"], ["args"])
    return [
        (_program(table, name, arguments, peaks_mib[run]), _trace(table, traces, run))
        for name, run, arguments in table
    ]


def _read_jobs(
    path: Path, traces: dict[str, Trace], peaks_mib: dict[str, float], gpu_mem_mib: int
) -> tuple[list[Job], bool, int]:
    """Also whether they come with their arguments, and how many use more memory than they say."""
    optional = ["gpus", "slowdown", "user", "args", "interactive", *serving_columns.COLUMNS]
    table = Table(path, ["job_id", "name", "submit_s", "gpu_mem_mib", "run"], optional)
    serving = serving_columns.Reader(table, path.parent)
    jobs: dict[str, Job] = {}
    names_arguments, understated = False, 0
    for job_id, name, submit, memory, run, gpus, slowdown, user, args, shell, *cells in table:
        if not job_id or job_id in jobs:
            raise table.fault(f"job_id {job_id!r} is empty or repeated", "give each job its own")
        trace = _trace(table, traces, run)
        role, slo, service = serving.read(trace, *cells)
        given_mib = _memory_mib(
            table, table.number_or_nan("gpu_mem_mib", memory, 0, _MOST_MIB), gpu_mem_mib
        )
        used_mib = _memory_mib(table, peaks_mib[run], gpu_mem_mib) or 0
        understated += used_mib > (given_mib or math.inf)
        options = Options(
            role=role,
            slo=slo,
            mem_mib=given_mib and max(given_mib, used_mib),
            slowdown=table.number("slowdown", slowdown, 1, 1000) if slowdown else None,
        )
        count = table.number("gpus", gpus or "1", 1, MOST_JOB_GPUS)
        if not count.is_integer():
            raise table.fault(f"gpus is {gpus!r}", "write a whole number")
        submit_s = table.number("submit_s", submit, 0, _LATEST_S)
        program = _program(table, name, args, options.mem_mib)
        interactive = bool(shell and table.number("interactive", shell, 0, 1))
        request = Request(job_id, program, submit_s, int(count), options, user, interactive)
        names_arguments |= bool(args)
        jobs[job_id] = Job(request, trace, service)
    if not jobs:
        raise table.fault("there are no jobs", "add a line for each")
    return sorted(jobs.values(), key=lambda job: job.request.submit_s), names_arguments, understated


def _memory_mib(table: Table, memory_mib: float, gpu_mem_mib: int) -> int | None:
    if memory_mib > gpu_mem_mib:
        raise table.fault(
            f"the job needs {memory_mib:.0f} MiB and a GPU has {format_size(gpu_mem_mib)}",
            "raise --gpu-mem",
        )
    return None if math.isnan(memory_mib) else max(math.ceil(memory_mib), 1)


def _trace(table: Table, traces: dict[str, Trace], run: str) -> Trace:
    if run not in traces:
        raise table.fault(f"run {run!r} is not in runs.csv", "add its samples there")
    return traces[run]
