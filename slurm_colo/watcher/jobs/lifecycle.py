"""The node's GPU jobs, from prolog to epilog. It is also the SLO control's Host."""

import asyncio
import dataclasses
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.gpu.mps import MpsError
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ColoError, Options, Run, format_size, printable
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import read_config
from slurm_colo.slurm.credit import credited_min, with_credit
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import read_request
from slurm_colo.slurm.tickets import is_ticket
from slurm_colo.watcher.apply import requeue
from slurm_colo.watcher.jobs import environment, joblog, ports
from slurm_colo.watcher.jobs.job import NodeJob, Record
from slurm_colo.watcher.jobs.jobdir import NodeDir, holds
from slurm_colo.watcher.jobs.mps_daemons import Daemons
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.observe import gres
from slurm_colo.watcher.observe.processes import Processes
from slurm_colo.watcher.observe.recording import Recording
from slurm_colo.watcher.site import Site
from slurm_colo.watcher.tenant import Tenant

log = logging.getLogger(__name__)


class Jobs:
    def __init__(
        self,
        settings: Settings,
        node: str,
        devices: Callable[[], Sequence[Device]],
        on_change: Callable[[], None],
        on_run: Callable[[Run], None],
    ) -> None:
        self.jobs: dict[int, NodeJob] = {}
        self.folder = NodeDir(settings.watcher.run_dir, node)
        self.daemons = Daemons(settings.watcher.mps_control, self.folder.mps)
        self.processes = Processes()
        self.node, self.on_change = node, on_change
        self.shares, self.lends = bool(settings.slurm.partition), settings.slurm.lend
        self._settings, self._devices, self._on_run = settings, devices, on_run
        self._cluster = Cluster()
        self._ports: dict[int, int] = {}  # of the jobs that are being admitted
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
        nameless = {raw_id for raw_id, job in self.jobs.items() if job.record.key is None}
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

    async def drop_departed(self) -> None:
        """End the jobs whose epilog never came, as when slurmd crashed."""
        for raw_id in [raw_id for raw_id, job in self.jobs.items() if not job.pids]:
            listed = await asyncio.to_thread(self._cluster.job, raw_id)
            if not (listed and listed.holds_nodes):
                self.folder.end(raw_id)

    def tenants(self) -> list[Tenant]:
        return [job.tenant(job.record.request) for job in self.jobs.values() if job.record.request]

    async def _admit(self, raw_id: int) -> None:
        told, began_s = self.folder.beginning(raw_id)
        listed = await asyncio.to_thread(self._cluster.job, raw_id)
        if listed and listed.pinned_gpus:  # Slurm 22.05 tells the prolog only one of them
            told = [str(number) for number in listed.pinned_gpus]
        own = {number: gpu for number, gpu in self.gpus().items() if str(number) in told}
        if not (listed and own):
            log.warning("ignoring job %d: it has ended, or NVML lacks its GPU %s", raw_id, told)
            self.folder.end(raw_id)
            return
        request = read_request(listed.comment)
        started_s = time.time() - (time.monotonic() - began_s)
        recording = Recording(self._settings.history.interval_s)
        record = Record(listed, request, [*own.values()], started_s, began_s, recording, [*own])
        job = NodeJob(self.folder.job(raw_id), record)
        if request:
            await self._prepare_sharing(job, request.options)
        self.jobs[raw_id] = job
        self._write_task(job)
        log.info("job %s starts on GPU %s", listed.job_id, ",".join(map(str, own)))
        self.on_change()

    async def _prepare_sharing(self, job: NodeJob, options: Options) -> None:
        record, settings, devices = job.record, self._settings, self._devices()
        record.site = Site.read(await asyncio.to_thread(read_config))
        record.naming = Naming.choose(
            settings.watcher.device_names,
            fenced=record.site.fences_gpus,
            mixed=settings.slurm.mixed,
        )
        record.served = record.naming.served(record.gpus, devices)
        models = {device.model for device in devices}
        record.pci_order = record.naming is not Naming.UUIDS and len(models) > 1
        record.threads_pct = options.threads_pct or 100
        self._count_credit(record)
        if job.serves:
            self._give_port(job)
        if settings.watcher.preload and options.preload:
            await self._give_preload(job)
        if (binding := record.slurm.binding) and (count := binding.restarts):
            record.notices.append(
                f"sharing had this job requeued; its earlier output, which says why, is in "
                f"{record.slurm.log_path}.{count}"
            )
        try:
            if options.mps:
                await self.daemons.acquire(job)
        except MpsError as error:
            record.notices.append(f"MPS could not start ({error}), {environment.WITHOUT_MPS}")

    async def _give_preload(self, job: NodeJob) -> None:
        record, library = job.record, self._settings.setup.preload_path
        if not library.exists():
            record.notices.append(f"{library} is missing, so it runs without; tell your admin")
            return
        record.preload = str(library)
        # If we cannot read what a job runs, it sees the whole GPU, as it would without the preload.
        with suppress(ColoError):
            if record.slurm.batch:
                script = await asyncio.to_thread(self._cluster.script, record.slurm)
                record.shows_cap = not environment.names_a_fraction(f"{script} {job.arguments()}")

    def _give_port(self, job: NodeJob) -> None:
        record = job.record
        self._ports = {
            raw_id: port for raw_id, port in self._ports.items() if raw_id in self._locks
        }
        given = {*self._ports.values(), *(each.record.port or 0 for each in self.jobs.values())}
        if port := ports.free_port(*self._settings.watcher.ports, given):
            record.port = self._ports[job.raw_id] = port
        else:
            record.notices.append("no port is free for COLO_PORT; ask your admin for watcher.ports")

    def _count_credit(self, record: Record) -> None:
        """What an earlier run was credited is still in the limit, and counts as paid ahead."""
        limit_min = record.slurm.time_limit_min or 0
        record.time_held.credited_min = credited = _credit_in_limit(record.slurm)
        share = self._settings.control.max_credit_pct / 100
        record.most_credit_min = (
            int((limit_min - credited) * share) if limit_min and share else None
        )

    async def _name(self, job: NodeJob, arguments: str | None) -> None:
        record = job.record
        if record.key is None and arguments is not None:
            profile = record.request.options.profile if record.request else None
            key = await asyncio.to_thread(
                self._cluster.profile_key, record.slurm, arguments, profile
            )
            record.key = replace(key, gpu_model=job.gpu.model)
            job.save()

    async def _retire(self, raw_id: int, folder: Path, ended_s: float) -> None:
        job = self.jobs.pop(raw_id, None) or NodeJob.load(folder)
        self.on_change()
        if job:
            job.folder = folder
            log.info("job %s has ended", job.record.slurm.job_id)
            try:
                await self._name(job, job.arguments() or "")
            except ColoError as error:
                log.warning("job %d goes unrecorded: %s", raw_id, error)
            await asyncio.to_thread(_explain_no_gpu, job)
            if (why := job.record.evicted) and not job.leaving:
                await asyncio.to_thread(requeue.after_eviction, job, self._cluster, why)
            room_mib = await asyncio.to_thread(self._room_run_out_of, job)
            if not is_ticket(job.record.slurm) and (run := job.run(self.node, ended_s, room_mib)):
                self._on_run(run)
            if job.record.request and job.record.request.options.mps:
                await self.daemons.release(job)
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)

    def _room_run_out_of(self, job: NodeJob) -> int | None:
        """If sharing or its limit left the job short of memory, say so and return what it had."""
        record, listed = job.record, job.record.slurm
        declared_mib = record.request.options.mem_mib if record.request else None
        limited = record.request and (declared_mib or record.shared or job.borrows)
        if record.evicted or not (limited and joblog.ends_with(listed, joblog.OUT_OF_MEMORY)):
            return None
        peak_mib = record.recording.peak_mem_mib or 0
        room_mib = declared_mib or job.borrowed_mib or max(job.reserved_mib or 0, peak_mib)
        ours = record.lent or not declared_mib  # the guess was ours, or the room was lent
        cause = "while sharing" if ours else "under its --colo-mem"
        why = f"this job ran out of GPU memory {cause} ({format_size(room_mib)})"
        again = self.lends and ours and listed.requeue and listed.binding
        if not (again and requeue.after_failure(job, self._cluster, why)):
            remedy = "raise --colo-mem" if declared_mib else "its next run gets more room"
            joblog.append(listed, f"{why}; {remedy}")
        return room_mib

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
            job.record.threads_pct = threads_pct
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
        job = self.jobs.get(job_id)
        if not job:
            return False
        record = job.record
        own_min, most_min = record.time_held.credited_min + minutes, record.most_credit_min or 0

        def extend() -> bool:
            # The watchers of its other nodes, or another tool, may have changed its comment.
            listed = self._cluster.job(job_id)
            if not listed or (all_min := _credit_in_limit(listed) + minutes) > most_min:
                return False
            comment = with_credit(listed.comment, max(own_min, all_min))
            self._cluster.extend_time_limit(listed.job_id, minutes, comment)
            record.slurm = dataclasses.replace(record.slurm, comment=comment)
            return True

        if own_min > most_min or not await _succeeds(job_id, extend):
            return False
        record.time_held.credited_min = own_min
        job.save()
        return True


def _credit_in_limit(job: Job) -> int:
    credited = credited_min(job.comment)
    return credited if credited < (job.time_limit_min or 0) else 0


async def _succeeds(raw_id: int, action: Callable[[], bool | None]) -> bool:
    try:
        return await asyncio.to_thread(action) is not False
    except ColoError as error:
        log.warning("job %d: %s", raw_id, error)
        return False


def _explain_no_gpu(job: NodeJob) -> None:
    """A script may have named its GPU by the node's number, which its MPS daemon does not use."""
    record = job.record
    renumbered = record.mps and record.naming in (Naming.UUIDS, Naming.GUARDED)
    if renumbered and joblog.ends_with(record.slurm, joblog.NO_GPU):
        joblog.append(
            record.slurm,
            "under MPS this job's GPUs count from 0, so the numbers in SLURM_JOB_GPUS do not name "
            "them; leave CUDA_VISIBLE_DEVICES as it is, or set it to $COLO_GPU_UUIDS",
        )
