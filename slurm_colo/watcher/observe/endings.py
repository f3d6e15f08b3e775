"""Noticing that Slurm ends or suspends a job, and ending its MPS clients before they are killed.

A client that is killed with kernels queued can fail every other client of its server.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from slurm_colo.guard import Phase
from slurm_colo.model import ColoError
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs

log = logging.getLogger(__name__)

_LONGEST_GAP_S = 15.0
_BEFORE_KILL_S = 3.0
_GRACE_S = 2.0  # for a client that has had its SIGTERM, and is leaving by itself


@dataclass
class _Watch:
    reads: int | None = None
    stirred_s: float | None = None  # since we last asked Slurm
    asked_s: float = 0.0
    gap_s: float = 0.5
    asking: bool = False


class Endings:
    """Slurm may signal a job's shell alone, which leaves no trace on its other processes.

    But the order passes through slurmstepd, which otherwise sleeps. So Slurm is asked about a job
    only once its slurmstepd has stirred, and ever less often if that never rests.
    """

    def __init__(self, node_jobs: Jobs, cluster: Cluster) -> None:
        self._jobs, self._cluster = node_jobs, cluster
        self._watches: dict[int, _Watch] = {}

    def due(self) -> Iterator[int]:
        """The jobs to `follow` now. Call it at each sample."""
        jobs, now_s = self._jobs.jobs, time.monotonic()
        self._watches = {raw_id: self._watches.get(raw_id) or _Watch() for raw_id in jobs}
        for raw_id, reads in self._jobs.processes.step_reads().items():
            if not (watch := self._watches.get(raw_id)):
                continue
            if reads != watch.reads:
                watch.reads, watch.stirred_s = reads, now_s
            elif watch.stirred_s is None:
                watch.gap_s = _Watch.gap_s
            job = jobs[raw_id]
            # Of a job without --colo, only a suspension matters.
            matters = job.record.request or job.phase is Phase.SUSPENDED or not job.util_pct
            rested = not watch.asking and now_s >= watch.asked_s + watch.gap_s
            if watch.stirred_s is not None and matters and rested and job.phase is not Phase.ENDING:
                watch.asking = True
                yield raw_id

    async def follow(self, raw_id: int) -> None:
        job, watch = self._jobs.jobs.get(raw_id), self._watches.get(raw_id)
        if not (job and watch):
            return
        stirred_s, watch.stirred_s = watch.stirred_s or 0.0, None
        try:
            listed = await asyncio.to_thread(self._cluster.job, raw_id)
            if job.phase is not Phase.ENDING:  # the answer may be from before we requeued it
                job.update(listed)
        except ColoError:
            watch.stirred_s = stirred_s
        finally:
            watch.asked_s, watch.asking = time.monotonic(), False
            watch.gap_s = min(2 * watch.gap_s, _LONGEST_GAP_S)
        if job.phase is Phase.ENDING:
            self._jobs.on_change()
            log.info("job %d is ending, so it is held no more", raw_id)
            if not job.record.mps.own_server:
                await self._end_before_the_kill(job, stirred_s)

    async def step_ended(self, raw_id: int, step_pid: int, *, batch: bool) -> None:
        """The step's last task has exited, and slurmstepd waits for us before it kills the rest."""
        job = self._jobs.jobs.get(raw_id)
        if not job or job.record.mps.own_server or not (daemon := self._jobs.daemons.of(job)):
            return
        if not (batch or job.record.site.kills_orphans):
            return  # what the step leaves behind lives on, and the job may be counting on that
        self._jobs.scan()
        left = self._jobs.processes.of_step(raw_id, step_pid, with_unknown=batch)
        deadline_s = time.monotonic() + _GRACE_S
        with suppress(ColoError):
            while left := left and left & (await asyncio.to_thread(daemon.clients)).keys():
                if time.monotonic() > deadline_s:
                    log.info("job %d: ending the MPS clients that its step left", raw_id)
                    await self._jobs.end_clients(raw_id, frozenset(left))
                    return
                await asyncio.sleep(0.2)

    async def _end_before_the_kill(self, job: NodeJob, told_s: float) -> None:
        """After KillWait, Slurm kills a job that outstays SIGTERM without calling any hook."""
        wait_s, raw_id = job.record.site.kill_wait_s, job.record.slurm.raw_id
        await asyncio.sleep(told_s + max(wait_s - _BEFORE_KILL_S, wait_s / 2) - time.monotonic())
        if self._jobs.jobs.get(raw_id) is job:
            await self._jobs.end_clients(raw_id)
