"""Turns a cycle's actions into calls to Slurm."""

import logging
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.scheduler import actions
from slurm_colo.scheduler.actions import Action, Bind, Wait
from slurm_colo.scheduler.snapshot import Failure
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.request import with_reason

log = logging.getLogger(__name__)


def _turn(action: Action) -> int:
    """Ordinary jobs are kept back before a bind, and a ticket holds its GPUs until after it."""
    if isinstance(action, actions.Defer | actions.Exclude):
        return 0
    if isinstance(action, Bind | actions.Release):
        return 1
    return 3 if isinstance(action, actions.SubmitTicket) else 2


class Applier:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ticket_s = math.ceil(2 * settings.dispatcher.tick_s) + 10
        self._workers = ThreadPoolExecutor(4)  # each call is a process of scontrol

    def apply(self, decided: Iterable[Action]) -> list[Failure]:
        calls = [action for action in decided if not isinstance(action, Wait | actions.Recall)]
        results: list[Failure | None] = []
        for _, turn in groupby(sorted(calls, key=_turn), key=_turn):
            results += self._workers.map(self._try, turn)
        return [failure for failure in results if failure]

    def _try(self, action: Action) -> Failure | None:
        try:
            self._call(action)
        except ColoError as error:  # often its job has just started or ended
            log.warning("%s: %s", type(action).__name__, error)
            return Failure(action, str(error))
        except Exception as error:  # one odd job must not keep the others waiting
            log.exception("%s failed", type(action).__name__)
            return Failure(action, repr(error))
        return None

    def _call(self, action: Action) -> None:
        cluster = self._cluster
        match action:
            case Bind(job, request, binding, first, any_gpu):
                cluster.bind(job, request, binding, first=first, any_gpu=any_gpu)
                log.info("job %s %s", job.job_id, binding.why)
            case actions.Park(job, reason):
                cluster.park(job)
                log.info("job %s is parked again: %s", job.job_id, reason)
            case actions.Release(job, request, why, exclude, on_mixed, first):
                cluster.release(job, request, exclude, on_mixed=on_mixed, first=first)
                log.info("job %s is left to Slurm, on whole GPUs: %s", job.job_id, why)
            case actions.Exclude(queued, nodes):
                cluster.exclude(queued, nodes)
            case actions.Defer(job, tasks, seconds, why):
                cluster.defer(tasks, with_reason(job.comment, why), seconds)
            case actions.Rebill(job):
                cluster.rebill(job)
            case actions.Expire(job):
                cluster.expire(job)
                log.info("job %s is ended: its GPU-minutes have run out", job.job_id)
            case actions.Demote(job):
                cluster.demote(job)
            case actions.CancelTickets(tickets):
                cluster.cancel(tickets)
            case actions.RerankTicket(ticket, priority):
                cluster.set_priority(ticket, priority)
            case actions.SubmitTicket(name, job, request, exclude, priority, partition, qos):
                cluster.submit_ticket(
                    name,
                    job,
                    request,
                    partition=partition,
                    qos=qos,
                    exclude=exclude,
                    priority=priority,
                    lasts_s=self._ticket_s,
                )
