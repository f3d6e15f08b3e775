"""Noticing the jobs that have run out of GPU memory."""

import asyncio
import time

from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.outputs import Outputs
from slurm_colo.watcher.sessions.registry import Registry


class Shortfalls:
    """Sets `NodeJob.ran_out`, by the preload's count of refusals or else by the job's output."""

    def __init__(self, jobs: Jobs, preloads: Registry | None) -> None:
        self._jobs, self._preloads = jobs, preloads
        self._outputs: dict[int, tuple[NodeJob, Outputs]] = {}
        self._told_s: dict[int, float] = {}  # the time of each job's last refusal that counted
        self._looking = asyncio.Lock()

    async def look(self) -> None:
        """Call it after each sample, without waiting for it: a job's file system may hang."""
        if self._looking.locked():
            return
        async with self._looking:
            jobs = [job for job in self._jobs.jobs.values() if job.record.request]
            self._outputs = {job.raw_id: (job, self._of(job)) for job in jobs}
            self._told_s = {job.raw_id: self._told_s.get(job.raw_id, 0) for job in jobs}
            seen = [(job, self._of(job), set(job.pids), set(job.gpu_pids)) for job in jobs]
            now_s = time.monotonic()

            def search() -> list[bool]:
                return [
                    out.look(pids, on, now_s, search=job.limited) for job, out, pids, on in seen
                ]

            for job, found in zip(
                jobs, await asyncio.to_thread(search) if jobs else [], strict=True
            ):
                job.ran_out |= (not job.gpu_pids and self._was_refused(job)) or found

    async def last_look(self, job: NodeJob) -> None:
        if job.limited:
            refused, outputs = self._was_refused(job), self._of(job)
            async with self._looking:
                found = await asyncio.to_thread(outputs.last_look, time.monotonic())
            job.ran_out |= refused or found

    def _of(self, job: NodeJob) -> Outputs:
        known, outputs = self._outputs.get(job.raw_id, (None, None))
        return outputs if outputs and known is job else Outputs(job)

    def _was_refused(self, job: NodeJob) -> bool:
        refusals = self._preloads and self._preloads.refusals(job.raw_id)
        if not refusals or refusals.recovered or refusals.at_s <= self._told_s.get(job.raw_id, 0):
            return False
        self._told_s[job.raw_id] = refusals.at_s
        return True
