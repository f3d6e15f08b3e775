"""Keeps the promises made to the jobs of a shared GPU while they run.

NVML cannot split a GPU's load among MPS clients. So when a shared GPU is saturated, each job is
measured while the others are held for a moment. `guard/giving_way.py` says who gives way.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from slurm_colo.config import Settings
from slurm_colo.guard.giving_way import (
    Occupant,
    duties,
    share_of_slowdown,
    short_of_memory,
    too_slow,
)
from slurm_colo.model import SATURATED_PCT
from slurm_colo.watcher.apply.evict import Evictions
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.serving import LatencyLog
from slurm_colo.watcher.sessions.manager import Sessions

log = logging.getLogger(__name__)

_CALM_S = 4.0  # a reading stays low for a while after a hold
_WINDOW_S = 1.0  # how far back a utilization reading may reach
_PERIOD_S = 1.0  # of running and being held
_PROBE_GAP_S, _LONGEST_GAP_S = 60, 600  # a probe costs each neighbour a second or two


@dataclass
class _Gpu:
    loads: dict[int, float] = field(default_factory=dict)  # by job, as last measured
    probe_at_s: float = 0.0
    gap_s: float = _PROBE_GAP_S
    busy: bool = False


class Crowding:
    def __init__(
        self,
        settings: Settings,
        roster: Jobs,
        sampler: Sampler,
        keeper: Sessions,
        services: LatencyLog,
        evictions: Evictions,
        start: Callable[[Awaitable[None]], object],
    ) -> None:
        self._roster, self._sampler, self._keeper, self._start = roster, sampler, keeper, start
        self._sample_s, self._patience_s = settings.watcher.sample_s, settings.control.evict_after_s
        self._services, self._evict = services, evictions.begin
        self._gpus: dict[str, _Gpu] = {}

    def check(self) -> None:
        """Call it after each sample."""
        for raw_id, job in self._roster.jobs.items():
            if job.evictable and job.holdable and self._keeper.out_of_credit(raw_id):
                self._evict(raw_id, "it was paused for as long as its time limit can make up for")
        for raw_id in self._services.to_move(self._patience_s):
            self._evict(raw_id, "an SLO on its GPU stayed missed after it joined another server")
        for uuid, reading in self._sampler.readings.items():
            jobs = self._jobs_on(uuid)
            if len(jobs) < 2:
                self._gpus.pop(uuid, None)
                continue
            gpu = self._gpus.setdefault(uuid, _Gpu())
            if any(job.borrows for job in jobs):
                for job in jobs:
                    job.record.lent = True
            for raw_id in short_of_memory(self._occupants(jobs, gpu), jobs[0].gpu.total_mib):
                self._evict(raw_id, "the owner of the GPU memory that it borrowed needs it")
            # Beside an SLO, that controller alone decides when training runs.
            serves = any(job.record.request and job.record.request.options.slo for job in jobs)
            serves |= any(job.protected for job in jobs)  # and so do its bubbles
            saturated = (reading.util_pct or 0) >= SATURATED_PCT
            if saturated and not (serves or gpu.busy) and sum(bool(j.gpu_pids) for j in jobs) > 1:
                gpu.busy = True
                self._start(self._relieve(uuid, gpu))

    def _jobs_on(self, uuid: str) -> list[NodeJob]:
        return [
            job
            for job in self._roster.jobs.values()
            if uuid in job.uuids and job.record.slurm.binding and not job.record.evicted
        ]

    async def _relieve(self, uuid: str, gpu: _Gpu) -> None:
        """Hold back whoever must give way, for as long as the others need it."""
        try:
            counted_s = crowded_s = time.monotonic()
            while len(jobs := [job for job in self._jobs_on(uuid) if job.gpu_pids]) > 1:
                if gpu.loads.keys() != {job.raw_id for job in jobs}:
                    gpu.probe_at_s, gpu.gap_s = 0, _PROBE_GAP_S
                if time.monotonic() >= gpu.probe_at_s:
                    await self._probe(uuid, gpu, jobs)
                occupants = self._occupants(jobs, gpu)
                if (raw_id := too_slow(occupants, self._patience_s)) is not None:
                    self._evict(raw_id, "it and its neighbours slowed each other for too long")
                held = duties(occupants)
                duty = min(held.values(), default=1)
                await asyncio.sleep(duty * _PERIOD_S)
                if held:
                    with self._holding(uuid, list(held)):
                        await asyncio.sleep((1 - duty) * _PERIOD_S)
                passed_s, counted_s = time.monotonic() - counted_s, time.monotonic()
                self._count_losses(jobs, gpu, held, passed_s)
                if held or (self._sampler.readings[uuid].util_pct or 0) >= SATURATED_PCT:
                    crowded_s = counted_s
                elif counted_s > crowded_s + _CALM_S:
                    return
        finally:
            gpu.busy = False

    async def _probe(self, uuid: str, gpu: _Gpu, jobs: Sequence[NodeJob]) -> None:
        loads = {}
        for job in jobs:
            others = [other for other in jobs if other is not job]
            loads[job.raw_id] = job.placed_load
            if all(other.holdable for other in others):
                with self._holding(uuid, [other.raw_id for other in others]):
                    await asyncio.sleep(_WINDOW_S + self._sample_s)
                if (util_pct := self._sampler.readings[uuid].util_pct) is not None:
                    # A reading ends at 100%, where each of its processes may want that much.
                    full = util_pct >= SATURATED_PCT
                    loads[job.raw_id] = len(job.gpu_pids) if full else util_pct / 100
        gpu.loads = loads
        gpu.gap_s = _PROBE_GAP_S if sum(loads.values()) > 1 else min(2 * gpu.gap_s, _LONGEST_GAP_S)
        gpu.probe_at_s = time.monotonic() + gpu.gap_s
        log.info("GPU %s is saturated; its jobs' own loads are %s", uuid, loads)

    @contextmanager
    def _holding(self, uuid: str, raw_ids: Sequence[int]) -> Iterator[None]:
        reason = f"slowdown on {uuid}"
        holders = [holder for raw_id in raw_ids if (holder := self._keeper.holder(raw_id))]
        try:
            for holder in holders:
                holder.hold(reason)
            yield
        finally:
            for holder in holders:
                holder.release(reason)

    @staticmethod
    def _count_losses(
        jobs: Sequence[NodeJob], gpu: _Gpu, held: dict[int, float], passed_s: float
    ) -> None:
        duty, total = min(held.values(), default=1), sum(gpu.loads.values())
        rest = total - sum(gpu.loads[raw_id] for raw_id in held)
        for job in jobs:
            speed = duty / max(total, 1) + (job.raw_id not in held) * (1 - duty) / max(rest, 1)
            job.record.lost_s += (1 - speed) * passed_s
            running = duty if job.raw_id in held else 1  # its Holder counts the rest
            job.record.company.slowed_s += 0 if job.paced else (running - speed) * passed_s

    @staticmethod
    def _occupants(jobs: Sequence[NodeJob], gpu: _Gpu) -> list[Occupant]:
        now_s = time.monotonic()
        return [
            Occupant(
                job.raw_id,
                record.began_s,
                job.borrows,
                evictable=job.evictable and not job.serves,
                memory_mib=job.memory_mib or 0,
                load=gpu.loads.get(job.raw_id, 0),
                placed_load=job.placed_load,
                slowdown=share_of_slowdown(request.options.slowdown, request.node_count),
                done_s=now_s - record.began_s - record.lost_s,
                lost_s=record.lost_s,
            )
            for job in jobs
            for record in [job.record]
            if (request := record.request)
        ]
