"""The watcher's loops: answer the prolog and epilog, sample the GPUs, report."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.nvml import Device, Nvml, Reading
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, Run
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import GpuStatus, JobStatus, NodeReport
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.watcher import attribution, exporter
from slurm_colo.watcher.disk import write_fault
from slurm_colo.watcher.job import NodeJob
from slurm_colo.watcher.lifecycle import Roster
from slurm_colo.watcher.slo.manager import SloKeeper
from slurm_colo.watcher.uplink import Uplink

log = logging.getLogger(__name__)

_CHECK_S, _MEND_S = 20.0, 3.0
_HUNG_S = 30.0
_RUNNING_SAMPLES = 256
_RETRY_S = 10.0
_NVML_WINDOW_S = 1.0  # how far back a utilization reading may reach
_UNREAD = Reading(None, None, {}, {})


class Watcher:
    def __init__(self, settings: Settings, node: str) -> None:
        self._settings, self._node = settings.watcher, node
        self._nvml = Nvml()
        self._roster = Roster(settings, node, self._nvml.devices, self._changed, self._finished)
        self._keeper = SloKeeper(settings.control, self._roster, self._roster.folder.job_socket)
        self._problems, self._gpu_problems = Problems(), Problems()
        self._metrics = exporter.exporting(settings.export, node, self._gpus, Cluster().hides_jobs)
        try:
            self._roster.folder.create()
            spool = Path(settings.watcher.spool_dir, node)
            self._uplink = Uplink(Dispatcher(settings, 10), spool, self._problems)
        except OSError as error:
            raise ColoError(f"{error}; run the watcher as the user that slurmd runs as") from error
        self._readings: dict[Device, Reading] = {}
        self._read_s = time.monotonic()
        self._occupants: dict[Device, tuple[set[int], float]] = {}  # who is on it, and since when
        self._disk_fault: str | None = None
        self._retry_s: dict[int, float] = {}
        self._report_now = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        folder, daemons = self._roster.folder, self._roster.daemons
        with folder.lock.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise ColoError(
                    f"a watcher for {self._node} runs already; stop it first"
                ) from error
            self._roster.adopt()
            await daemons.sweep()
            folder.hook_socket.unlink(missing_ok=True)
            hooks = await asyncio.start_unix_server(self._serve_hook, folder.hook_socket)
            folder.hook_socket.chmod(0o600)
            log.info("watching %d GPUs on %s", len(self._nvml.devices), self._node)
            async with hooks, self._keeper, self._metrics, self._tasks as tasks:
                await self._sample()
                tasks.create_task(_repeat(self._sample, self._settings.sample_s))
                tasks.create_task(_repeat(self._report, self._settings.report_s, self._report_now))
                tasks.create_task(_repeat(self._check, _CHECK_S))
                tasks.create_task(_repeat(lambda: daemons.check(only_broken=True), _MEND_S))

    def _changed(self) -> None:
        self._keeper.sync(self._roster.tenants())
        self._report_now.set()

    def _finished(self, run: Run) -> None:
        self._uplink.queue(run)
        self._report_now.set()

    async def _serve_hook(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(ValueError, ConnectionError):
                await self._settle(int(await reader.readline()))
        finally:
            writer.close()

    async def _settle(self, raw_id: int) -> None:
        try:
            await self._roster.settle(raw_id)
        except Exception as error:  # one odd job must not end the watch over the others
            bug = not isinstance(error, ColoError | OSError)
            log.warning("job %d: %s; trying again in %g s", raw_id, error, _RETRY_S, exc_info=bug)
            self._retry_s[raw_id] = time.monotonic() + _RETRY_S

    async def _sample(self) -> None:
        known = {pid for job in self._roster.jobs.values() for pid in job.pids}
        self._readings = await asyncio.to_thread(
            lambda: {device: self._nvml.read(device, known) for device in self._nvml.devices}
        )
        now_s = self._read_s = time.monotonic()
        for device, reading in self._readings.items():
            subject = f"GPU {device.index}"
            self._gpu_problems.note(subject, reading.problem and f"{subject}: {reading.problem}")
        self._retry_s = {raw_id: at_s for raw_id, at_s in self._retry_s.items() if at_s > now_s}
        for raw_id in self._roster.unsettled() - self._retry_s.keys():
            self._tasks.create_task(self._settle(raw_id))
        jobs = self._roster.jobs
        for device in self._nvml.devices:
            present = {raw_id for raw_id, job in jobs.items() if device in job.record.gpus}
            if device not in self._occupants or self._occupants[device][0] != present:
                self._occupants[device] = present, now_s
        pids = self._roster.scan()
        for raw_id, job in jobs.items():
            job.pids = pids.get(raw_id, set())
            self._measure(raw_id, job, now_s)
        self._keeper.sync(self._roster.tenants())

    def _measure(self, raw_id: int, job: NodeJob, now_s: float) -> None:
        record = job.record
        readings = [self._readings.get(gpu, _UNREAD) for gpu in record.gpus]
        on_gpu = {pid for reading in readings for pid in reading.process_mib} & job.pids
        if record.request:
            on_gpu = (on_gpu & job.gpu_pids) | {
                pid for pid in on_gpu - job.gpu_pids if self._roster.job_of(pid) == raw_id
            }
        job.gpu_pids = on_gpu
        occupants = [self._occupants.get(gpu, (set(), now_s)) for gpu in record.gpus]
        record.shared |= any(len(present) > 1 for present, _ in occupants)
        alone = all(
            present == {raw_id} and now_s - since_s >= _NVML_WINDOW_S
            for present, since_s in occupants
        )
        job.util_pct = attribution.utilization(readings, job.pids, alone=alone)
        job.memory_mib = attribution.memory_mib(readings, job.pids, alone=alone)
        was_paused_s, job.paused_s = job.paused_s, self._keeper.paused_s(raw_id)
        own_pace = job.util_pct if job.paused_s == was_paused_s else None
        if record.recording.add(now_s - record.began_s, own_pace, job.memory_mib):
            job.unreported = True
            job.save()

    async def _check(self) -> None:
        await self._roster.daemons.check(only_broken=False)
        await self._roster.drop_departed()

    async def _report(self) -> None:
        fault = self._disk_fault = await asyncio.to_thread(write_fault, self._roster.folder.jobs)
        self._problems.note("run_dir", fault and f"{fault}; no --colo job comes until it has room")
        now_s = time.monotonic()
        self._problems.check_clock()
        hung = now_s > self._read_s + self._settings.sample_s + _HUNG_S
        self._problems.note("NVML", "NVML hangs; check the driver" if hung else None)
        if hung:
            self._readings = dict.fromkeys(
                self._readings, Reading(None, None, {}, {}, "NVML hangs")
            )
        fresh = [job for job in self._roster.jobs.values() if job.unreported]
        runs = [thin(run, _RUNNING_SAMPLES) for job in fresh if (run := job.run(self._node, now_s))]
        report = NodeReport(
            self._node, self._gpus(), runs, [], [*self._problems.current().values()]
        )
        if await asyncio.to_thread(self._uplink.send, report):
            for job in fresh:
                job.unreported = False

    def _gpus(self) -> list[GpuStatus]:
        return [self._gpu_status(gpu) for gpu in self._readings]

    def _gpu_status(self, gpu: Device) -> GpuStatus:
        reading, daemons = self._readings[gpu], self._roster.daemons
        jobs = {raw_id: job for raw_id, job in self._roster.jobs.items() if gpu in job.record.gpus}
        servers = {daemons.of(job) if job.record.mps else key for key, job in jobs.items()}
        return GpuStatus(
            node=self._node,
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            total_mib=gpu.total_mib,
            memory_mib=reading.memory_mib,
            util_pct=reading.util_pct,
            links=list(gpu.links),
            usable=not (reading.problem or daemons.broken(gpu) or self._disk_fault),
            sharing=None if len(jobs) < 2 else "mps" if len(servers) == 1 else "time-sliced",
            problem=reading.problem or daemons.problem(gpu),
            jobs=[self._job_status(raw_id, job) for raw_id, job in jobs.items()],
        )

    def _job_status(self, raw_id: int, job: NodeJob) -> JobStatus:
        record = job.record
        binding = record.slurm.binding
        return JobStatus(
            job_id=record.slurm.job_id,
            uid=record.slurm.uid,
            user=record.slurm.user,
            name=record.slurm.name,
            role=record.request.options.role.value if record.request else "whole",
            threads_pct=record.threads_pct if record.mps else 100,
            mps=record.mps,
            reserved_mib=job.reserved_mib,
            memory_mib=job.memory_mib,
            util_pct=job.util_pct,
            paused_pct=round(self._keeper.paused_pct(raw_id), 1),
            slo=self._keeper.slo(raw_id),
            placement=binding.why if binding else None,
        )


async def _repeat(
    action: Callable[[], Awaitable[None]], period_s: float, wake: asyncio.Event | None = None
) -> None:
    wake = wake or asyncio.Event()
    while True:
        wake.clear()
        try:
            await action()
        except (ColoError, OSError) as error:
            log.warning("%s", error)
        with suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), period_s)
