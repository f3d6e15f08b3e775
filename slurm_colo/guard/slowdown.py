"""Who is held back on a GPU whose jobs slow each other, and who leaves if that is not enough.

Jobs slow each other by the sum of their loads, once that is over 1. Borrowers give way first, and
then owners that use more than they were placed for.
"""

from collections.abc import Iterator, Mapping, Sequence

from slurm_colo.guard.actions import Action, Charge, Evict, Hold
from slurm_colo.guard.loads import OVERUSE
from slurm_colo.guard.snapshot import JobView
from slurm_colo.model import Cause

Loads = Mapping[int, float]  # by job

_SPENT = 0.7  # of the time that a job accepts to lose; from there on others are held for it
_LEAST_DUTY = 0.05
_FAIR, _OVERUSING, _BORROWING = range(3)


def relieve(jobs: Sequence[JobView], loads: Loads, patience_s: float) -> Iterator[Action]:
    total = sum(loads.values())
    if any(job.lost_s > _allowed_s(job) + patience_s and total > job.slowdown for job in jobs):
        guilty = [
            job
            for job in jobs
            if job.evictable and not job.serves
            if _standing(job, loads) > _FAIR and loads[job.job_id] > OVERUSE
        ]
        if guilty:
            worst = max(guilty, key=lambda job: (_standing(job, loads), job.began_s))
            why = "it and its neighbours slowed each other for too long"
            yield Evict(worst.job_id, Cause.SLOWDOWN, why)
    yield from _holds(jobs, loads)


def charges(loads: Loads, duties: Mapping[int, float], passed_s: float) -> Iterator[Charge]:
    """`duties`: of the jobs that were held during that time."""
    duty, total = min(duties.values(), default=1), sum(loads.values())
    rest = total - sum(loads.get(job_id, 0) for job_id in duties)
    for job_id in loads:
        speed = duty / max(total, 1) + (job_id not in duties) * (1 - duty) / max(rest, 1)
        if speed < 1:
            yield Charge(job_id, (1 - speed) * passed_s, (duties.get(job_id, 1) - speed) * passed_s)


def _holds(jobs: Sequence[JobView], loads: Loads) -> Iterator[Hold]:
    """Nobody is held for a burst while the others can still afford it."""
    total, busy = sum(loads.values()), [job for job in jobs if loads[job.job_id]]
    pressed = [j for j in busy if j.lost_s >= _SPENT * _allowed_s(j) and total > j.slowdown]
    if not pressed:
        return
    best = min(_standing(job, loads) for job in pressed)
    yielding = [job.job_id for job in busy if job.holdable and _standing(job, loads) > best]
    rest = total - sum(loads[job_id] for job_id in yielding)
    most = 1 + _SPENT * (min(j.slowdown for j in pressed if _standing(j, loads) == best) - 1)
    duty = _LEAST_DUTY
    if (
        yielding and rest < most
    ):  # the others run at 1/total while these do, and must average 1/most
        alone = 1 / max(rest, 1)
        duty = max((alone - 1 / most) / (alone - 1 / total), _LEAST_DUTY)
    yield from (Hold(job_id, duty) for job_id in yielding)


def _standing(job: JobView, loads: Loads) -> int:
    if job.borrows:
        return _BORROWING
    return _OVERUSING if loads[job.job_id] > job.placed_load + OVERUSE else _FAIR


def _allowed_s(job: JobView) -> float:
    return (job.slowdown - 1) * job.done_s
