"""What sharing did for a job, a user or the site, worked out from the runs that ended.

A run saves the GPU time that its work would have taken alone, less its part of its GPUs' time.
While n jobs are on a GPU, each has 1/n of it. A run that is requeued saves nothing and still has
its part, since its work may be lost, unless it has a lease.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.history.series import known_mean
from slurm_colo.model import Run, Sharing
from slurm_colo.placement.profile import mean_load_pct

_MOST_GUESSED = 0.05  # of a run's time; past this its slowdown is unknown
_SUMMED = "used_gpu_s", "paused_s", "slowed_s", "guessed_s"  # a loss on one node stalls them all
_NOISE_S = 5  # a probe or two

# `total`, for a million runs: SQLite sums them without holding them, or Python's lock.
TOTAL_SQL = f"""
SELECT count(*), count(nullif(shared, 0)), count(nullif(
        guessed_s <= {_MOST_GUESSED} * duration_s
        AND duration_s > slowdown * alone_s + {_NOISE_S}, 0
    )), count(nullif(requeued, 0)), total(paused_s), total(kept * alone_s * gpus) / 3600,
    total(used_gpu_s) / 3600, (total(kept * alone_s * gpus) - total(used_gpu_s)) / 3600
FROM (
    SELECT max(shared) AS shared, max(requeued) AS requeued, max(slowdown) AS slowdown,
        max(duration_s) AS duration_s, sum(gpus) AS gpus, total(used_gpu_s) AS used_gpu_s,
        total(paused_s) AS paused_s, total(guessed_s) AS guessed_s,
        max(max(duration_s) - total(paused_s + slowed_s + guessed_s), 0) AS alone_s,
        max(resumes) OR NOT max(requeued) AS kept
    FROM shares WHERE {{where}} GROUP BY placed_s, job_id
)"""


class Savings(Struct):
    """A sum over runs with --colo. A job has one run, and one more for each restart."""

    runs: int = 0
    shared_runs: int = 0
    slowed_runs: int = 0  # by more than they accepted
    restarts: int = 0
    paused_s: float = 0.0
    gpu_hours_alone: float = 0.0
    gpu_hours_used: float = 0.0
    gpu_hours_saved: float = 0.0

    def add(self, run: Run) -> None:
        if not (sharing := run.sharing):
            return
        alone_s = _alone_s(run, sharing)
        self.runs += 1
        self.shared_runs += sharing.shared_s > 0
        self.slowed_runs += _was_slowed(run, sharing)
        self.restarts += sharing.requeued is not None
        self.paused_s += sharing.paused_s
        self.gpu_hours_alone += (
            0 if sharing.requeued and not sharing.resumes else alone_s * run.gpus / 3600
        )
        self.gpu_hours_used += sharing.used_gpu_s / 3600
        self.gpu_hours_saved = self.gpu_hours_alone - self.gpu_hours_used


class JobReport(Struct, kw_only=True):
    """Of a job, or of an array's tasks together. An unknown figure is None."""

    job_id: str
    colo: bool  # whether it ran with --colo
    tasks: int
    ended: bool  # False if its last run was requeued
    elapsed_s: float
    neighbours: list[str]
    shared_pct: float
    paused_s: float
    slowdown: float | None
    accepted_slowdown: float | None
    util_pct: float | None
    peak_mem_mib: int | None
    reserved_mib: int | None
    borrowed: bool
    out_of_memory: bool
    restarts: int
    restart_reasons: list[str]
    gpu_hours_saved: float
    waited_s: float | None = None  # in the queue, before all its runs
    gpu_hours_billed: float = 0.0
    gpu_hours_whole: float = 0.0  # that whole GPUs would be billed for the same work
    swaps: int = 0
    swapped_s: float = 0.0
    swap_wait_s: float = 0.0  # for GPU memory; it is part of `paused_s`
    slo: str | None = None
    latencies_ms: list[float] = []  # the SLO's statistic, in each period with the same neighbours


class Harm(Struct):
    """What sharing cost one run."""

    job_id: str
    uid: int
    ended_s: float
    kind: Literal["slowed", "restarted", "failed"]
    cause: str  # of a restart
    text: str


def harms(run: Run) -> Iterator[Harm]:
    if not (sharing := run.sharing):
        return
    of = partial(Harm, run.job_id or "", run.key.uid, run.started_s + run.duration_s)
    if sharing.failed:
        yield of("failed", "", "it ran out of the GPU memory that sharing left it")
    if sharing.requeued:
        yield of("restarted", sharing.cause or "", sharing.requeued)
    if _was_slowed(run, sharing):
        factor = run.duration_s / max(_alone_s(run, sharing), 1)
        yield of("slowed", "", f"{factor:.2f} x its time alone; it accepted {sharing.slowdown:g}")


def total(runs: Iterable[Run]) -> Savings:
    savings = Savings()
    for run in _whole_runs(runs):
        savings.add(run)
    return savings


def report(job_id: str, runs: Sequence[Run]) -> JobReport:
    """`runs`: at least one, oldest first. Pace and memory are those of each task's last run."""
    tasks = _attempts(runs)
    every, lasts = [run for task in tasks for run in task], [task[-1] for task in tasks]
    savings, shares = total(every), [run.sharing for run in every if run.sharing]
    final = [(run, run.sharing) for run in lasts if run.sharing]
    elapsed_s = sum(run.duration_s for run in every)
    alone_s = sum(_alone_s(*each) for each in final)
    measured = alone_s > 0 and all(_is_measured(*each) for each in final)
    waits = [max(run.started_s - run.submitted_s, 0) for run in every if run.submitted_s]
    return JobReport(
        job_id=job_id,
        colo=bool(shares),
        tasks=len(tasks),
        ended=not any(sharing.requeued for _, sharing in final),
        elapsed_s=round(elapsed_s, 1),
        neighbours=list(dict.fromkeys(job for sharing in shares for job in sharing.neighbours)),
        shared_pct=round(min(100 * sum(each.shared_s for each in shares) / (elapsed_s or 1), 100)),
        paused_s=round(savings.paused_s, 1),
        slowdown=round(sum(run.duration_s for run in lasts) / alone_s, 2) if measured else None,
        accepted_slowdown=final[-1][1].slowdown if final else None,
        util_pct=known_mean(map(mean_load_pct, lasts)),
        peak_mem_mib=_most(run.peak_mem_mib for run in lasts),
        reserved_mib=_most(sharing.reserved_mib for _, sharing in final),
        borrowed=any(sharing.borrowed for _, sharing in final),
        out_of_memory=any(run.out_of_memory_mib is not None for run in lasts),
        restarts=savings.restarts,
        restart_reasons=list(dict.fromkeys(each.requeued for each in shares if each.requeued)),
        gpu_hours_saved=round(savings.gpu_hours_saved, 4),
        waited_s=round(sum(waits), 1) if waits else None,
        gpu_hours_billed=round(sum(map(_billed_s, every)) / 3600, 4),
        gpu_hours_whole=round(
            savings.gpu_hours_alone + sum(_billed_s(e) for e in every if not e.sharing) / 3600, 4
        ),
        swaps=sum(each.swaps for each in shares),
        swapped_s=round(sum(each.swapped_s for each in shares), 1),
        swap_wait_s=round(sum(each.swap_wait_s for each in shares), 1),
        slo=final[-1][1].slo if final else None,
        latencies_ms=[each.latency_ms for sharing in shares for each in sharing.latencies],
    )


def _attempts(runs: Sequence[Run]) -> list[list[Run]]:
    """For each task, its last run and those that led to it. Slurm uses a job id again one day."""
    tasks: dict[str | None, list[Run]] = defaultdict(list)
    for run in _whole_runs(runs):
        earlier = tasks[run.job_id]
        if earlier and not (earlier[-1].sharing and earlier[-1].sharing.requeued):
            earlier.clear()
        earlier.append(run)
    return list(tasks.values())


def _whole_runs(runs: Iterable[Run]) -> Iterable[Run]:
    """Each node of a job records a run of its own. Those of one start are joined."""
    starts: dict[object, Run] = {}
    for run in runs:
        key = (
            (run.job_id, run.sharing.placed_s) if run.sharing and run.sharing.placed_s else id(run)
        )
        first = starts.setdefault(key, run)
        if first is not run and (one := first.sharing) and (other := run.sharing):
            sharing = replace(
                one,
                neighbours=one.neighbours + other.neighbours,
                shared_s=max(one.shared_s, other.shared_s),
                requeued=one.requeued or other.requeued,
                resumes=one.resumes or other.resumes,
                **{name: getattr(one, name) + getattr(other, name) for name in _SUMMED},
            )
            starts[key] = replace(
                first,
                gpus=first.gpus + run.gpus,
                duration_s=max(first.duration_s, run.duration_s),
                peak_mem_mib=_most([first.peak_mem_mib, run.peak_mem_mib]),
                sharing=sharing,
            )
    return starts.values()


def _alone_s(run: Run, sharing: Sharing) -> float:
    return max(run.duration_s - sharing.paused_s - sharing.slowed_s - sharing.guessed_s, 0)


def _billed_s(run: Run) -> float:
    return run.duration_s * run.gpus * (run.sharing.billed_pct if run.sharing else 100) / 100


def _was_slowed(run: Run, sharing: Sharing) -> bool:
    if not (sharing.slowdown and _is_measured(run, sharing)):
        return False
    return run.duration_s > sharing.slowdown * _alone_s(run, sharing) + _NOISE_S


def _is_measured(run: Run, sharing: Sharing) -> bool:
    return sharing.guessed_s <= _MOST_GUESSED * run.duration_s


def _most(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
