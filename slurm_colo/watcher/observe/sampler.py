"""Reads the GPUs, and works out what each job does on them."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psutil

from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.nvml import Nvml, Reading
from slurm_colo.guard import Phase
from slurm_colo.guard.loads import WINDOW_S, own_load_pct
from slurm_colo.model import SATURATED_PCT
from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.observe import attribution
from slurm_colo.watcher.observe.processes import shm_identity, stop_is_noticed
from slurm_colo.watcher.sessions.registry import Registry

log = logging.getLogger(__name__)

_IDLE_S = 3.0  # between readings of a node with no job
_HUNG_S = 30.0
_UNREAD = Reading(None, None, {}, {})
_ASTRAY = (
    "a process of this job opened a GPU that is not the job's, and was killed; without MPS its "
    "GPU's number means another, so submit it again, or set CUDA_VISIBLE_DEVICES=$COLO_GPU_UUIDS"
)


class Sampler:
    def __init__(
        self,
        nvml: Nvml,
        node_jobs: Jobs,
        held_s: Callable[[int], float],
        preloads: Registry | None = None,
    ) -> None:
        self._preloads = preloads
        self.readings: dict[str, Reading] = {}  # by UUID, as are the two below
        self.stray_mib: dict[str, int] = {}
        self._occupants: dict[str, attribution.Occupants] = defaultdict(attribution.Occupants)
        self._held_s: dict[int, float] = {}  # at the sample before
        self._nvml, self._jobs, self._held_s_now = nvml, node_jobs, held_s
        self.read_s = -math.inf
        self._reading_since_s = math.inf
        self._problems = Problems()

    def hangs(self) -> bool:
        if hung := time.monotonic() > self._reading_since_s + _HUNG_S:
            self.readings = dict.fromkeys(self.readings, Reading(None, None, {}, {}, "NVML hangs"))
        return hung

    def left_s(self, uuid: str) -> float:
        """When a job last left the GPU. Infinite if no reading has been made since."""
        occupants = self._occupants[uuid]
        return math.inf if occupants.present - self._jobs.jobs.keys() else occupants.left_s

    async def sample(self) -> None:
        jobs = self._jobs.jobs
        if not jobs and time.monotonic() < self.read_s + _IDLE_S:
            return
        before = {raw_id: job.pids for raw_id, job in jobs.items()}
        self._reading_since_s = time.monotonic()
        try:
            known, servers = set().union(*before.values()), self._jobs.daemons.server_pids()
            places = [job.uuids for job in jobs.values()]
            self.readings = await asyncio.to_thread(self._read, known, servers, places)
        finally:
            self._reading_since_s = math.inf
        passed_s, self.read_s = time.monotonic() - self.read_s, time.monotonic()
        pids = self._jobs.scan()
        for uuid, reading in self.readings.items():
            present = {raw_id for raw_id, job in jobs.items() if uuid in job.uuids}
            self._occupants[uuid].see(present, self.read_s)
            owned = set().union(*(each.get(job, ()) for each in (before, pids) for job in present))
            self.stray_mib[uuid] = attribution.stray_mib(reading, owned)
        held_before, self._held_s = self._held_s, {job: self._held_s_now(job) for job in jobs}
        for raw_id, job in jobs.items():
            job.pids = pids.get(raw_id, set())
            self._measure(raw_id, job)
            held_s = self._held_s[raw_id] - held_before.get(raw_id, 0)
            if self._preloads:
                self._measure_pace(self._preloads, job, passed_s, held_s)
            if job.record.request and job.phase is not Phase.SUSPENDED:
                age_s = max(self.read_s - job.record.usage.began_s, 0)
                self._count_company(job, min(passed_s, age_s))
            job.add_reading(self.read_s, passed_s, held=bool(held_s) and not job.paced)
        for raw_id, job in list(jobs.items()):
            if job.record.mps.attached and job.record.environment.naming is Naming.GUARDED:
                await self._end_trespassers(raw_id, job)

    def _read(
        self, pids: set[int], servers: set[int], places: list[tuple[str, ...]]
    ) -> dict[str, Reading]:
        """An open NVML blocks GPU resets and MIG changes, so an idle node closes it."""
        self._nvml.open()
        readings = {}
        for device in self._nvml.devices:
            crowded = sum(device.uuid in uuids for uuids in places) > 1
            reading = self._nvml.read(device, pids | servers if crowded else set())
            readings[device.uuid] = reading
            for pid in servers:
                reading.process_mib.pop(pid, None)
            subject = f"GPU {device.index}"
            self._problems.note(subject, reading.problem and f"{subject}: {reading.problem}")
        if not self._jobs.jobs:
            self._nvml.close()
        return readings

    def _measure(self, raw_id: int, job: NodeJob) -> None:
        record = job.record
        readings = [self.readings.get(uuid, _UNREAD) for uuid in job.uuids]
        on_gpu = {pid for reading in readings for pid in reading.process_mib} & job.pids
        if record.request and on_gpu != job.gpu_pids:
            on_gpu -= {pid for pid in on_gpu - job.gpu_pids if self._jobs.job_of(pid) != raw_id}
            job.notices_stops = any(map(stop_is_noticed, on_gpu))
            seen = set(map(shm_identity, job.pids)) - {None}
            if record.mps.attached and seen and shm_identity("self") not in seen:
                record.mps.attached = False  # as the plugin has found, and told the job
        job.gpu_pids = on_gpu
        occupants = [self._occupants[uuid] for uuid in job.uuids]
        if not record.usage.shared and any(len(each.present) > 1 for each in occupants):
            record.usage.shared = True
            if record.request and not record.request.options.mem_mib:
                job.expose()
        alone = all(each.is_only(raw_id, self.read_s) for each in occupants)
        counted = job.pids | self._jobs.daemons.own_server_pids(job)
        job.share_pct = attribution.share_pct(readings, counted, alone=alone)
        busiest_pct = max((r.util_pct for r in readings if r.util_pct is not None), default=None)
        job.util_pct = own_load_pct(job.share_pct, busiest_pct, alone=alone)
        if job.busy_pct is not None:
            job.util_pct = job.busy_pct
        for uuid, reading in zip(job.uuids, readings, strict=True):
            job.memory_by_gpu[uuid] = mib = attribution.memory_mib(reading, job.pids, alone=alone)
            if alone and job.gpu_pids and mib and reading.memory_mib is not None:
                self.stray_mib[uuid] = min(self.stray_mib[uuid], reading.memory_mib - mib)

    def _measure_pace(
        self, preloads: Registry, job: NodeJob, passed_s: float, held_s: float
    ) -> None:
        """On a GPU that the job has alone, NVML's reading stands."""
        work, measured = preloads.take_work(job.raw_id), None
        job.gated = preloads.governs(job.raw_id, job.gpu_pids)
        known = preloads.knows(job.raw_id, job.gpu_pids)
        job.bare_s = 0 if known else job.bare_s + min(passed_s, WINDOW_S)
        shared = [uuid for uuid in job.uuids if len(self._occupants[uuid].present) > 1]
        loads_pct = (self.readings.get(uuid, _UNREAD).util_pct or 0 for uuid in shared)
        crowded = max(loads_pct, default=0) >= SATURATED_PCT
        if job.gated and job.phase is not Phase.SUSPENDED and passed_s < math.inf:
            measured = job.pace.measure(work, passed_s, held_s, crowded=crowded)
        job.paced = measured is not None and bool(shared)
        if measured and shared:
            job.record.usage.company.slowed_s += 0 if job.serves else measured.lost_s
            if job.busy_pct is None:
                job.util_pct = measured.util_pct

    def _count_company(self, job: NodeJob, passed_s: float) -> None:
        record, jobs = job.record, self._jobs.jobs.values()
        mates = {
            uuid: [
                each for each in jobs if uuid in each.uuids and each.phase is not Phase.SUSPENDED
            ]
            for uuid in job.uuids
        }
        record.usage.company.add([len(each) for each in mates.values()], passed_s)
        others = [other for each in mates.values() for other in each if other is not job]
        for other in others:
            listed, request = other.record.slurm, other.record.request
            record.usage.company.served |= bool(request and request.options.slo) or other.protected
            if listed.uid == record.slurm.uid or not record.site.hides_jobs:
                record.usage.company.meet(listed.job_id)

    async def _end_trespassers(self, raw_id: int, job: NodeJob) -> None:
        others = [reading for uuid, reading in self.readings.items() if uuid not in job.uuids]
        for pid in job.pids & {pid for reading in others for pid in reading.process_mib}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if self._jobs.job_of(pid) == raw_id:
                    log.warning("job %d: killing process %d, which is on another GPU", raw_id, pid)
                    process.kill()
                    await asyncio.to_thread(joblog.append, job, _ASTRAY)
