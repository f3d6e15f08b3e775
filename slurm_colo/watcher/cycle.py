"""The watcher's loop: observe the node, ask the guard, and apply what it says."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from slurm_colo.config import Settings
from slurm_colo.guard import Evict, GpuView, Guard, NodeSnapshot, Starved, memory, swap
from slurm_colo.watcher.apply.actions import Applier
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe import snapshot
from slurm_colo.watcher.observe.latencies import LatencyLog
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.observe.shortfalls import Shortfalls
from slurm_colo.watcher.sessions.manager import Sessions
from slurm_colo.watcher.sessions.registry import Shortage

_BLIND_S = 5.0  # how long holds outlast a sample that is overdue
_LEFTOVERS_S = 60.0  # after a job came or went, memory that no job holds is taken to stay


class Cycle:
    def __init__(
        self,
        settings: Settings,
        jobs: Jobs,
        sampler: Sampler,
        sessions: Sessions,
        start: Callable[[Awaitable[None]], Awaitable[object]],
    ) -> None:
        self._jobs, self._sampler, self._sessions, self._start = jobs, sampler, sessions, start
        self._sample_s = settings.watcher.sample_s
        self._latencies = LatencyLog(jobs, sampler, sessions)
        self._shortfalls = Shortfalls(jobs, sessions.preloads)
        self._guard = Guard(settings.control.evict_after_s)
        self._applier = Applier(jobs, sessions, start, self._sample_s)
        self._stepping = asyncio.Lock()
        self._swap_mib = settings.watcher.swap_mib
        self._swaps = self._applier.swaps if self._swap_mib else None
        self.swap_now = asyncio.Event()
        if sessions.preloads:
            sessions.preloads.on_swap = self.swap_now.set
            sessions.preloads.on_hello = lambda: self._show_room(self._snapshot())
            sessions.preloads.make_room = self._make_room

    async def step(self) -> None:
        async with self._stepping:
            await self._observe()
            actions = self._guard.step(self._snapshot())
            for job in self._jobs.jobs.values():
                job.ran_out, job.recalled = False, None
            self._applier.step(actions)
            self._start(self._shortfalls.look())

    async def swap(self) -> None:
        """Between steps, since a job may be waiting. It needs no new sample."""
        if self._swaps and self._jobs.jobs:
            self._swaps.look()
            seen = self._snapshot()
            self._applier.apply([*swap.arrange(seen)])
            self._show_room(seen)

    async def script_ended(self, job: NodeJob, *, succeeded: bool) -> None:
        """Slurm learns of it only once this returns."""
        if not job.phase.departs:
            await self._shortfalls.last_look(job)
            if job.ran_out:
                await self.step()
        await asyncio.gather(*job.notices)
        await self._applier.evictions.script_ended(job, succeeded=succeeded)

    async def job_ended(self, job: NodeJob) -> None:
        """For the end of a job without a script, or one that came while no watcher was there."""
        record, eviction = job.record, None
        if not (record.request and record.slurm.binding):
            return
        if not (job.script_ended or record.ending.departure or record.ending.cancelled):
            await self._shortfalls.last_look(job)
        if job.ran_out and not record.ending.departure:
            seen, total_mib = snapshot.view(job, time.monotonic(), None, False), job.gpu.total_mib
            others_mib = max(total_mib - seen.reserved_mib, 1) * record.usage.shared
            for action in memory.ran_out(seen, total_mib, others_mib):
                if isinstance(action, Starved):
                    job.starve(action)
                elif isinstance(action, Evict):
                    eviction = action
        self._start(self._applier.evictions.after_its_end(job, eviction))

    async def _observe(self) -> None:
        for raw_id, job in self._jobs.jobs.items():
            job.busy_pct = self._sessions.take_busy_pct(raw_id)
        before = self._swaps.look() if self._swaps else {}
        await self._sampler.sample()
        if self._swaps:
            self._swaps.weigh(before)
        self._sessions.allow_holds_for(self._sample_s + _BLIND_S)
        self._sessions.sync(self._jobs.tenants())
        self._latencies.check()

    def _show_room(self, seen: NodeSnapshot) -> None:
        if self._swaps:
            for gpu in seen.gpus:
                self._swaps.show_room(gpu)

    def _make_room(self, shortage: Shortage) -> bool:
        """The job says only how much it wants. Whether the GPU is full is for NVML to say."""
        if self._swaps:
            self._swaps.look()
        reading = self._sampler.readings.get(shortage.gpu_uuid)
        seen = self._snapshot()
        gpu = next((gpu for gpu in seen.gpus if gpu.uuid == shortage.gpu_uuid), None)
        if not (gpu and reading and reading.memory_mib is not None):
            return False
        if _blocked_by_leftovers(shortage, gpu, seen.now_s, self._sampler.left_s(gpu.uuid)):
            return True
        if len(gpu.jobs) < 2:
            return False
        free_mib = gpu.total_mib - reading.memory_mib
        if self._swaps and any(self._jobs.jobs[e.job_id].record.swap.host_mib for e in gpu.jobs):
            return self._swap_for(shortage, seen, gpu, free_mib)
        if self._sampler.read_s < shortage.since_s:  # the reading is from before the GPU was full
            return True
        actions = memory.make_room(gpu, shortage.job_id, shortage.wanted_mib, free_mib)
        self._applier.apply(actions or [])
        return actions is not None

    def _swap_for(
        self, shortage: Shortage, seen: NodeSnapshot, gpu: GpuView, free_mib: float
    ) -> bool:
        """A refusal stands only once a sample that was taken after it bears it out."""
        asker = next((job for job in gpu.jobs if job.job_id == shortage.job_id), None)
        if not asker or asker.phase.departs:
            return False
        state = self._jobs.jobs[asker.job_id].swap
        # The driver frees a process's memory some time after that has stopped counting it.
        lingers = free_mib < shortage.wanted_mib <= gpu.free_mib
        if lingers or swap.can_get(seen, gpu, asker, shortage.wanted_mib):
            state.doubt_s = None
            self.swap_now.set()
            self._applier.apply(swap.evictions(gpu, asker.job_id, shortage.wanted_mib))
            return True
        if state.doubt_s is None or state.doubt_s < shortage.since_s:
            state.doubt_s = time.monotonic()
        return self._sampler.read_s < state.doubt_s

    def _snapshot(self) -> NodeSnapshot:
        return snapshot.snapshot(
            self._jobs, self._sampler, self._sessions, self._latencies, self._swap_mib
        )


def _blocked_by_leftovers(shortage: Shortage, gpu: GpuView, now_s: float, left_s: float) -> bool:
    """A process may outlive its job for a while, as under proctrack/linuxproc."""
    if left_s > now_s:  # the next reading will tell
        return True
    young = any(j.job_id == shortage.job_id and now_s < j.began_s + _LEFTOVERS_S for j in gpu.jobs)
    vacated = now_s < left_s + _LEFTOVERS_S or any(job.phase.departs for job in gpu.jobs)
    return (young or vacated) and gpu.free_mib < shortage.wanted_mib <= gpu.free_mib + gpu.stray_mib
