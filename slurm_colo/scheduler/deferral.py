"""Holds ordinary jobs to a GPU limit of which shared jobs use a part, unseen by Slurm.

Such a job's begin time is put off for some minutes at a time, so it starts if we are gone.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from slurm_colo.scheduler.actions import Defer
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.quotas import Quotas
from slurm_colo.slurm.ordinary_jobs import Queued
from slurm_colo.slurm.request import has_reason

_DEFER_S = 600
_SOON_S = 5  # a job whose own begin time is as near is dealt with now
_START_S = 10  # in which Slurm starts a job that we let go, if it has room
_MOST_A_CYCLE = 40


class Deferrals:
    def __init__(self, quotas: Quotas, backoff: Backoff) -> None:
        self._quotas, self._backoff = quotas, backoff
        self._waited: list[Queued] = []

    def keep_turns(self) -> None:
        """Before shared jobs are placed: those that were just let go have their GPUs first."""
        for each in self._waited:
            if ("let go", each.job.job_id) in self._backoff:
                self._quotas.promise(each.job, each.gpus)

    def review(self, queue: Sequence[Queued], now_s: float) -> list[Defer]:
        self._quotas.forget_promises()
        self._waited = []
        deferrals = (found for each in queue if each.gpus for found in self._review(each, now_s))
        return list(islice(deferrals, _MOST_A_CYCLE))

    def _review(self, each: Queued, now_s: float) -> Iterator[Defer]:
        job = each.job
        deferred, left_s = has_reason(job.comment), job.eligible_s - now_s
        own_begin = left_s > _SOON_S + _DEFER_S * deferred
        if own_begin or ("own begin", job.job_id) in self._backoff:
            return
        room, why = self._quotas.room_for(job, each.gpus)
        if room is None and not deferred:
            return
        tasks = each.tasks
        if room is None:
            room = len(tasks)
        elif job.held or job.dependency:  # it must not start unseen
            room = 0
        going, staying = tasks[:room], tasks[room:]
        self._quotas.promise(job, each.gpus * len(going))
        if deferred and going:
            self._backoff.add(("let go", job.job_id), _START_S)
            yield Defer(job, going, 0)
        if going and ("let go", job.job_id) in self._backoff:
            self._waited.append(each)
        if staying and (left_s < _DEFER_S / 2 or not deferred):
            if left_s > 0 and not deferred:
                self._backoff.add(("own begin", job.job_id), _SOON_S)
            yield Defer(job, staying, _DEFER_S, why)
