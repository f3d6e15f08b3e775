"""Turns a cycle's actions into calls to Slurm."""

import logging
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.scheduler import actions
from slurm_colo.scheduler.actions import Action, Bind, Wait
from slurm_colo.scheduler.snapshot import Failure
from slurm_colo.slurm.cluster import Cluster

log = logging.getLogger(__name__)


class Applier:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._partition, self._cluster = settings.slurm.partition, cluster
        self._ticket_s = math.ceil(2 * settings.dispatcher.tick_s) + 10
        self._workers = ThreadPoolExecutor(4)  # each call is a process of scontrol

    def apply(self, decided: Iterable[Action]) -> list[Failure]:
        """The binds come first: a ticket that has won holds their GPUs until it is cancelled."""
        calls = [action for action in decided if not isinstance(action, Wait | actions.Recall)]
        results = list(self._workers.map(self._try, (a for a in calls if isinstance(a, Bind))))
        results += map(self._try, (action for action in calls if not isinstance(action, Bind)))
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
            case actions.Demote(job):
                cluster.demote(job)
            case actions.CancelTickets(tickets):
                cluster.cancel(tickets)
            case actions.RerankTicket(ticket, priority):
                cluster.set_priority(ticket, priority)
            case actions.SubmitTicket(name, job, request, exclude, priority):
                cluster.submit_ticket(
                    name,
                    job,
                    request,
                    partition=self._partition,
                    exclude=exclude,
                    priority=priority,
                    lasts_s=self._ticket_s,
                )
