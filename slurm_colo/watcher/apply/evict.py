"""Making a job leave its GPU for a neighbour's sake, without losing it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from slurm_colo.model import ColoError
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.watcher.apply.requeue import FAILED_BY_ITSELF, requeue
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs

log = logging.getLogger(__name__)

_LONGEST_WARNING_S = 60, 600  # while a neighbour suffers, and at the end of a lease
_RETRY_S = 10
_PATIENCE_S = 600  # for its epilog, and for slurmctld


class Evictions:
    def __init__(self, roster: Jobs, start: Callable[[Awaitable[None]], object]) -> None:
        self._roster, self._start, self._cluster = roster, start, Cluster()

    def begin(self, raw_id: int, why: str) -> None:
        if (job := self._roster.jobs.get(raw_id)) and not job.leaving:
            job.leaving = True
            self._start(self._try(job, why))

    def resume(self) -> None:
        """Those that the watcher before this one began, or that slurmctld was away for."""
        for raw_id, job in self._roster.jobs.items():
            if job.record.evicted and not job.ending:
                self.begin(raw_id, job.record.evicted)

    def recall(self, reasons: Mapping[str, str]) -> None:
        """By job id, as the dispatcher asks. Its word may be about the job's run before."""
        for raw_id, job in self._roster.jobs.items():
            why, ran_s = reasons.get(job.record.slurm.job_id), time.time() - job.record.started_s
            if why and job.evictable and not job.leaving and ran_s >= (job.lease_s or math.inf):
                job.record.recalled = True
                self.begin(raw_id, why)

    async def _try(self, job: NodeJob, why: str) -> None:
        try:
            await _evict(self._roster, job, self._cluster, why)
        except BaseException:
            job.leaving = False
            raise


async def _evict(roster: Jobs, job: NodeJob, cluster: Cluster, why: str) -> None:
    """The job's own checkpoint signal, a safe end under MPS, and then back to the queue."""
    record, raw_id = job.record, job.record.slurm.raw_id
    await asyncio.to_thread(cluster.job, raw_id)  # without slurmctld it could not be requeued
    record.evicted = why
    job.save()
    roster.on_change()
    log.info("job %d must give way: %s", raw_id, why)
    if record.request and (warning := record.request.warning):
        try:
            await asyncio.to_thread(cluster.signal, record.slurm, warning)
        except ColoError as error:
            log.warning("job %d goes without its warning: %s", raw_id, error)
        until_s = time.monotonic() + min(warning.lead_s, _LONGEST_WARNING_S[record.recalled])
        # A job with a lease may still be writing its checkpoint when it has left the GPU.
        while (job.lease_s or job.gpu_pids) and time.monotonic() < until_s:
            if roster.jobs.get(raw_id) is not job:
                break
            await asyncio.sleep(0.2)
    if roster.jobs.get(raw_id) is job:
        await roster.end_clients(raw_id)
    until_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < until_s:
        try:
            if await asyncio.to_thread(_settle, job, cluster, why):
                return
            await asyncio.sleep(0.2)
        except ColoError as error:
            log.warning("job %d is not requeued yet: %s", raw_id, error)
            await asyncio.sleep(_RETRY_S)
    log.warning("job %d could not be requeued", raw_id)


def _settle(job: NodeJob, cluster: Cluster, why: str) -> bool:
    """Until its epilog has run, Slurm does not tell a job that has exited from a cancelled one."""
    listed = cluster.job(job.record.slurm.raw_id)
    if not listed:
        return True
    failed = listed.reason.startswith(FAILED_BY_ITSELF)
    if failed or listed.state in ("RUNNING", "COMPLETED", "PENDING"):
        requeue(job, cluster, why, listed.state == "PENDING")
        return True
    return listed.state != "COMPLETING"
