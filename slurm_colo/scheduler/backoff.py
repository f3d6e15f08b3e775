"""Jobs that were bound in vain: parking them again, and when to try them next."""

import logging
import time
from collections import Counter
from collections.abc import Container

from slurm_colo.model import ColoError
from slurm_colo.scheduler.mixed import Mixed
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job

log = logging.getLogger(__name__)

_START_S = 60  # how long Slurm's scheduler may take to look at a bound job
_VERDICT_S = 5  # after this, a pending reason is about the bound job and not the parked one
_HANDOVER_S = 15  # the same on mixed nodes, where its ticket must end first
_RETRY_S, _LONGEST_S = 30, 600


class Setbacks:
    def __init__(self, cluster: Cluster, mixed: Mixed | None) -> None:
        self._cluster, self._mixed = cluster, mixed
        self._verdict_s = _HANDOVER_S if mixed else _VERDICT_S
        self._until: dict[str, tuple[float, str]] = {}  # by job id: a monotonic time, and why
        self._failed_starts: Counter[str] = Counter()

    def add(self, job_id: str, reason: str, delay_s: float = _RETRY_S) -> None:
        self._until[job_id] = time.monotonic() + min(delay_s, _LONGEST_S), reason

    def reason(self, job_id: str) -> str | None:
        """Why the job is not to be tried yet."""
        until_s, reason = self._until.get(job_id, (0, ""))
        left_s = until_s - time.monotonic()
        return f"{reason}; next try in {left_s:.0f} s" if left_s > 0 else None

    def keep_only(self, job_ids: Container[str]) -> None:
        self._until = {key: value for key, value in self._until.items() if key in job_ids}
        for job_id in [job_id for job_id in self._failed_starts if job_id not in job_ids]:
            del self._failed_starts[job_id]

    def park_if_stuck(self, job: Job, now_s: float) -> bool:
        """A bound job that cannot start blocks its whole node, and a requeued one keeps its GPU."""
        if not (job.pending and (binding := job.binding)):
            return False  # without a binding, it was queued before its partition became the pool
        undecided = job.reason in ("None", "BeginTime", "Priority")
        if job.eligible_s > now_s + _VERDICT_S:
            delay_s, reason = job.eligible_s - now_s, "it was requeued"
        elif self._mixed and self._mixed.was_beaten(binding):
            delay_s, reason = 1, "an ordinary job took its GPU first"
        elif abs(now_s - binding.bound_s) > (_START_S if undecided else self._verdict_s):
            # Ever longer, since each such try keeps other jobs off the node for a moment.
            delay_s = _RETRY_S * 2 ** self._failed_starts[job.job_id]
            self._failed_starts[job.job_id] += 1
            reason = f"Slurm did not start it ({job.reason})"
        else:
            return False
        try:
            self._cluster.park(job)
        except ColoError as error:  # most likely it has just started
            log.info("job %s stays bound: %s", job.job_id, error)
            return False
        log.info("job %s is parked again: %s", job.job_id, reason)
        self.add(job.job_id, reason, delay_s)
        return True
