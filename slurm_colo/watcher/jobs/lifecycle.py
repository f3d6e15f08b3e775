"""The node's GPU jobs, from prolog to epilog. It is also the SLO control's Host."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ColoError, Run, printable
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.tickets import is_ticket
from slurm_colo.watcher.apply import time_credit
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.jobs import environment
from slurm_colo.watcher.jobs.admit import Admission
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.jobdir import NodeDir, holds
from slurm_colo.watcher.jobs.mps_daemons import Daemons
from slurm_colo.watcher.jobs.runs import run_of
from slurm_colo.watcher.observe import gres
from slurm_colo.watcher.observe.processes import Processes

log = logging.getLogger(__name__)


class Jobs:
    def __init__(
        self,
        settings: Settings,
        node: str,
        devices: Callable[[], Sequence[Device]],
        on_change: Callable[[], None],
        on_end: Callable[[NodeJob], Awaitable[None]],
        on_run: Callable[[Run], None],
        gives_preload: Callable[[], bool] = lambda: False,
        swap_mib: Callable[[], int] = lambda: 0,
    ) -> None:
        self.jobs: dict[int, NodeJob] = {}
        self.folder = NodeDir(settings.watcher.run_dir, node)
        self.daemons = Daemons(settings.watcher.mps_control, self.folder.mps)
        self.processes = Processes()
        self.node, self.on_change = node, on_change
        self.shares = bool(settings.slurm.partition)
        self._devices, self.on_end, self._on_run = devices, on_end, on_run
        self._cluster = Cluster()
        self._admission = Admission(
            settings, self.folder, self.daemons, devices, gives_preload, swap_mib
        )
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def gpus(self) -> dict[int, Device]:
        """By Slurm's numbers."""
        return gres.numbered(self.node, tuple(self._devices()))

    def adopt(self) -> None:
        """Carry on with the jobs of the watcher before this one."""
        for raw_id in self.folder.running_ids():
            if job := NodeJob.load(self.folder.job(raw_id)):
                self.jobs[raw_id] = job
                if job.record.request and job.record.request.options.mps:
                    self.daemons.adopt(job)

    def restore(self) -> None:
        """Write again whatever is missing of the files that jobs and the next watcher read."""
        damaged = {raw_id for raw_id, job in self.jobs.items() if not self._complete(job)}
        if damaged:  # only now, as the epilog moves folders on at any time
            damaged -= {raw_id for raw_id, _, _ in self.folder.ended()}
        with suppress(OSError):  # the disk is full, or the deletion goes on: try at the next sample
            for raw_id in damaged:
                self.folder.restore(raw_id)
                self.processes.announce_again(raw_id, self.folder.job(raw_id))
                self._write_task(self.jobs[raw_id])
            if not environment.client_is_shared(self.folder):
                environment.share_client(self.folder)

    def _complete(self, job: NodeJob) -> bool:
        names = ["record", *environment.files(job), *self.processes.step_files(job.raw_id)]
        return holds(job.folder, names)

    def unsettled(self) -> set[int]:
        new = self.folder.running_ids() - self.jobs.keys()
        nameless = {raw_id for raw_id, job in self.jobs.items() if job.record.usage.key is None}
        ended = {raw_id for raw_id, _, _ in self.folder.ended()}
        return (new | nameless | ended) - set(self._locks)

    async def settle(self, raw_id: int) -> None:
        """Bring our record of the job in line with its folders."""
        async with self._locks.setdefault(raw_id, asyncio.Lock()):
            for ended_id, ended_s, folder in self.folder.ended():
                if ended_id == raw_id:
                    await self._retire(raw_id, folder, ended_s)
            if raw_id not in self.jobs and self.folder.job(raw_id).exists():
                await self._admit(raw_id)
            if job := self.jobs.get(raw_id):
                await self._name(job, job.arguments())

    async def refresh(self) -> None:
        """End the jobs whose epilog never came, and notice consent that has been withdrawn."""
        lent = {uuid for job in self.jobs.values() if job.borrows for uuid in job.uuids}
        for raw_id, job in list(self.jobs.items()):
            if not job.pids or (job.record.slurm.restartable and lent.intersection(job.uuids)):
                listed = await asyncio.to_thread(self._cluster.job, raw_id)
                if listed and listed.requeue != job.record.slurm.requeue:
                    job.update(listed)
                if not (job.pids or (listed and listed.holds_nodes)):
                    self.folder.end(raw_id)

    def tenants(self) -> list[JobView]:
        return [job.tenant(job.record.request) for job in self.jobs.values() if job.record.request]

    async def _admit(self, raw_id: int) -> None:
        if not (job := await self._admission.admit(raw_id, self.gpus(), self.jobs)):
            self.folder.end(raw_id)
            return
        self.jobs[raw_id] = job
        self._write_task(job)
        log.info("job %s starts on GPUs %s", job.record.slurm.job_id, job.record.numbers)
        self.on_change()

    async def _name(self, job: NodeJob, arguments: str | None) -> None:
        record = job.record
        if record.usage.key is None and arguments is not None:
            profile = record.request.options.profile if record.request else None
            key = await asyncio.to_thread(
                self._cluster.profile_key, record.slurm, arguments, profile
            )
            record.usage.key = replace(key, gpu_model=job.gpu.model)
            job.save()

    async def _retire(self, raw_id: int, folder: Path, ended_s: float) -> None:
        job = self.jobs.pop(raw_id, None) or NodeJob.load(folder)
        if job:
            job.folder = folder
            await self.on_end(job)
            self.on_change()
            log.info("job %s has ended", job.record.slurm.job_id)
            try:
                await self._name(job, job.arguments() or "")
            except ColoError as error:
                log.warning("job %d goes unrecorded: %s", raw_id, error)
            if not is_ticket(job.record.slurm) and (run := run_of(job, self.node, ended_s)):
                self._on_run(run)
            if job.record.request and job.record.request.options.mps:
                await self.daemons.release(job)
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)

    def _write_task(self, job: NodeJob) -> None:
        if request := job.record.request:
            environment.write(job, request.options, self.daemons.of(job), self.folder)
        job.save()

    def scan(self) -> dict[int, set[int]]:
        """Each job's pids, as of now."""
        return self.processes.scan({raw_id: job.folder for raw_id, job in self.jobs.items()})

    def job_of(self, pid: int) -> int | None:
        raw_id = self.processes.job_of(pid)
        if raw_id is None:  # its step may have begun since the last sample
            self.scan()
            raw_id = self.processes.job_of(pid)
        return raw_id

    def set_threads(self, job_id: int, threads_pct: int) -> None:
        if job := self.jobs.get(job_id):
            job.record.environment.threads_pct = threads_pct
            self._write_task(job)

    def set_summary(self, job_id: int, text: str) -> None:
        if job := self.jobs.get(job_id):
            job.write("summary", printable(text))

    async def end_clients(self, job_id: int, pids: frozenset[int] | None = None) -> bool:
        job = self.jobs.get(job_id)
        if not (job and (daemon := self.daemons.of(job))):
            return True
        own = self.scan().get(job_id, set())  # a client may be younger than the last sample
        chosen = own if pids is None else own & pids
        return await _succeeds(job_id, lambda: daemon.end_clients(chosen))

    async def extend_time_limit(self, job_id: int, minutes: int) -> bool:
        if not (job := self.jobs.get(job_id)):
            return False
        done = await _succeeds(
            job_id, lambda: time_credit.extend(job.record, minutes, self._cluster)
        )
        job.save()
        return done


async def _succeeds(raw_id: int, action: Callable[[], bool | None]) -> bool:
    try:
        return await asyncio.to_thread(action) is not False
    except ColoError as error:
        log.warning("job %d: %s", raw_id, error)
        return False
