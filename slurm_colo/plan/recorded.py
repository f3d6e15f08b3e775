"""Makes a workload of the runs that a site has recorded, all on one model of GPU."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from slurm_colo.model import ColoError, Options, ProfileKey, Run
from slurm_colo.placement.profile import mean_load_pct, own_samples, with_margin
from slurm_colo.plan.workload import (
    MOST_JOB_GPUS,
    MOST_STEPS,
    Job,
    Program,
    Request,
    Trace,
    Workload,
    resample,
    steady,
)
from slurm_colo.slurm.identity import INTERACTIVE, model_of

_STEP_S = 15.0
_ACCOUNTING_STEP_S = 120.0  # weeks of a whole site, with little to see in each job


def from_accounting(
    runs: Sequence[Run], gpu_mem_mib: int, gpus: int | None = None, origin_s: float = 0
) -> Workload:
    if not any(run.started_s for run in runs):
        raise ColoError("a plan needs each job's start; add Start to sacct's --format")
    return _Maker(runs, gpu_mem_mib, _ACCOUNTING_STEP_S, origin_s, peaks=True).workload(
        runs, [], gpus
    )


def from_runs(
    runs: Sequence[Run], gpu_mem_mib: int, gpus: int | None = None, origin_s: float = 0
) -> Workload:
    """Jobs arrive when they really started. Imported runs are history, known from the start."""
    recorded = [run for run in runs if run.source == "watcher"]
    if not recorded:
        raise ColoError(
            "the history holds no job that ran under Slurm; "
            "let the watchers record some, or name a workload folder"
        )
    step_s = min(max(statistics.median(run.interval_s for run in recorded), 1), _STEP_S)
    imported = [run for run in runs if run.source == "import" and mean_load_pct(run) is not None]
    return _Maker(runs, gpu_mem_mib, step_s, origin_s, peaks=False).workload(
        recorded, imported, gpus
    )


class _Maker:
    """`peaks`: a lone sample is the run's highest load, and a run without any is fully busy."""

    def __init__(
        self, runs: Sequence[Run], gpu_mem_mib: int, step_s: float, origin_s: float, peaks: bool
    ) -> None:
        self._origin_s = origin_s
        self._gpu_mem_mib, self._step_s, self._peaks = gpu_mem_mib, step_s, peaks
        self._program, self._options, self._steady = cache(_program), cache(Options), cache(steady)
        self._means_pct: dict[Program | str, list[float]] = defaultdict(list)
        for run in () if peaks else runs:
            if (mean_pct := mean_load_pct(run)) is not None:
                for key in (program := self._program(run.key)), program.name:
                    self._means_pct[key].append(mean_pct)

    def workload(self, runs: Sequence[Run], earlier: Sequence[Run], gpus: int | None) -> Workload:
        odd, kept = Counter[str](), []
        for run in sorted(runs, key=lambda run: run.started_s):
            if why := self._obstacle(run, gpus or MOST_JOB_GPUS):
                odd[why] += 1
            else:
                kept.append(run)
        notes = [f"Left out: {count:,} {why}." for why, count in odd.items()]
        if not kept:
            raise ColoError(f"no job can be replayed. {' '.join(notes)} Check them, and --gpus")
        if large := sum((run.peak_mem_mib or 0) > self._gpu_mem_mib for run in kept):
            notes.append(
                f"{large:,} seem to have used more memory than such a GPU has, and count as "
                "filling it. If the GPUs are larger, give --gpu-mem."
            )
        history = [
            (self._program(run.key), self._trace(run))
            for run in sorted(earlier, key=lambda run: run.started_s)
            if run.duration_s <= MOST_STEPS * self._step_s
        ]
        jobs = [self._job(run) for run in kept]
        return Workload(self._step_s, jobs, history, names_arguments=True, notes=notes)

    def _obstacle(self, run: Run, most_gpus: int) -> str | None:
        if not 1 <= run.gpus <= most_gpus:
            return f"of more than {most_gpus:,} GPU(s)"
        if run.duration_s > MOST_STEPS * self._step_s:
            return f"that lasted over {MOST_STEPS:,} steps of {self._step_s:g} s"
        return "without a start" if self._peaks and not run.started_s else None

    def _job(self, run: Run) -> Job:
        peak_mib = run.peak_mem_mib
        size_mib = None if peak_mib is None else min(with_margin(peak_mib), self._gpu_mem_mib)
        request = Request(
            job_id=run.job_id or run.run_id,
            program=self._program(run.key),
            submit_s=run.started_s - self._origin_s,
            gpus=run.gpus,
            options=self._options(mem_mib=size_mib),
            user=_user(run.key.uid),
            interactive=run.key.script.startswith(INTERACTIVE),
        )
        return Job(request, self._trace(run))

    def _trace(self, run: Run) -> Trace:
        """Only the peak of its memory is recorded, so it holds that throughout."""
        steps, peak_mib = max(round(run.duration_s / self._step_s), 1), run.peak_mem_mib
        peak_mib = peak_mib and min(peak_mib, self._gpu_mem_mib)
        if self._peaks and len(run.util_pct) == 1:
            load_pct = run.util_pct[0]
            load = 1.0 if load_pct is None else load_pct / 100
            return self._steady(load, steps, peak_mib, is_peak=load_pct is not None)
        loads = own_samples(run)
        if np.isnan(loads).all():  # it shared throughout, so it gets its program's load
            program = self._program(run.key)
            means_pct = self._means_pct.get(program) or self._means_pct.get(program.name) or [100]
            return self._steady(statistics.fmean(means_pct) / 100, steps, peak_mib)
        times_s = np.arange(loads.size, dtype=np.float64) * run.interval_s
        loads = resample(times_s, loads, run.duration_s, self._step_s).load
        return Trace(loads, self._steady(0, steps, peak_mib).memory_mib)


_user = cache(str)


def _program(key: ProfileKey) -> Program:
    return Program(f"{key.uid} {key.script} {model_of(key.arguments)}".strip(), key.arguments)
