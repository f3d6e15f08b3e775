"""Writes why each parked job waits into its AdminComment, where squeue and scontrol show it."""

import logging
from collections.abc import Collection, Iterable

from slurm_colo.daemon.rate_limit import RateLimit
from slurm_colo.model import ColoError
from slurm_colo.scheduler.actions import Wait, WaitCause
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import read_request, with_reason

log = logging.getLogger(__name__)

# Each is an update to slurmctld, and a line in its log.
_UPDATES_PER_S, _BURST = 2, 8
_AGAIN_S = 60  # for one job: the figures in a reason change all the time


def discreet(cause: WaitCause | None, text: str, private: Collection[str]) -> str:
    """A reason, without what PrivateData keeps from users."""
    if cause is WaitCause.NO_ROOM and "nodes" in private:
        return "no GPU has room for it"
    if cause is WaitCause.LIMIT and not {"usage", "accounts", "users"}.isdisjoint(private):
        return "it has reached a limit of its account or QOS"
    return text


class Reasons:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._updates = RateLimit(_UPDATES_PER_S, _BURST)
        self._told: dict[int, tuple[float, object]] = {}  # by raw id: when, and of what cause

    def tell(self, waits: Iterable[Wait], snapshot: Snapshot) -> None:
        """Jobs that have been told nothing come first, in the order given."""
        now_s = snapshot.uptime_s
        self._updates.refill(now_s)
        if self._updates.left < 1:
            return
        first: dict[int, Wait] = {}
        tasks: dict[int, list[Job]] = {}  # an array's waiting tasks are one record in Slurm
        for wait in waits:
            first.setdefault(wait.job.raw_id, wait)
            tasks.setdefault(wait.job.raw_id, []).append(wait.job)
        self._told = told = {key: entry for key, entry in self._told.items() if key in first}
        due = [key for key in first if key not in told] + [
            key
            for key, (at_s, cause) in told.items()
            if now_s > at_s + _AGAIN_S or cause is not first[key].cause
        ]
        for key in due:
            if self._updates.left < 1:
                break
            job, cause, text = first[key]
            told.pop(key, None)
            told[key] = now_s, cause
            if job.parked(snapshot.now_s):
                self._write(tasks[key], discreet(cause, text, snapshot.site.private))

    def _write(self, tasks: list[Job], text: str) -> None:
        try:
            if request := read_request(tasks[0].comment):
                text = f"{request.all_gpus} GPU{'s' * (request.all_gpus > 1)}; {text}"
                if with_reason(tasks[0].comment, text) != tasks[0].comment:
                    self._updates.left -= 1
                    self._cluster.tell(tasks, text)
        except ColoError as error:  # it has just ended
            log.info("job %s is not told why it waits: %s", tasks[0].job_id, error)
