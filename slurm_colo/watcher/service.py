"""The watcher's timers and wiring: answer the hooks, run the cycle, report."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.nvml import Nvml
from slurm_colo.gpu.report import proof_path
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, Run
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import GpuStatus, NodeReport
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.watcher import exporter, status
from slurm_colo.watcher.cycle import Cycle
from slurm_colo.watcher.jobs import environment, retire
from slurm_colo.watcher.jobs.disk import write_fault
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.jobs.runs import run_of
from slurm_colo.watcher.observe.endings import Endings
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.preload.proof import Proof
from slurm_colo.watcher.sessions.manager import Sessions
from slurm_colo.watcher.uplink import Uplink

log = logging.getLogger(__name__)

_CHECK_S, _MEND_S = 20.0, 3.0
_RUNNING_SAMPLES = 256
_RETRY_S = 10.0
_PROVE_S = 2.0
_SWAP_S = 0.25
_UNLIMITED = "without MPS no job can be limited, so none gets a neighbour; run `colo doctor` there"


class Watcher:
    def __init__(self, settings: Settings, node: str) -> None:
        self._settings, self._node = settings.watcher, node
        nvml, cluster = Nvml(), Cluster()
        report = proof_path(settings.watcher.spool_dir, node)
        self._proof = Proof(
            settings.setup.preload_path,
            report,
            lambda: nvml.driver,
            swaps=bool(settings.watcher.swap_mib),
        )
        self._jobs = Jobs(
            settings,
            node,
            lambda: nvml.devices,
            self._changed,
            self._ended,
            self._finished,
            self._gives_preload,
            self._swap_mib,
        )
        folder = self._jobs.folder
        self._sessions = Sessions(
            settings.control,
            self._jobs,
            folder.job_socket,
            preload_socket=folder.preload_socket if settings.watcher.preload else None,
        )
        self._sampler = Sampler(nvml, self._jobs, self._sessions.paused_s, self._sessions.preloads)
        self._endings = Endings(self._jobs, cluster)
        self._cycle = Cycle(settings, self._jobs, self._sampler, self._sessions, self._start)
        self._problems = Problems()
        self._metrics = exporter.exporting(settings.export, node, self._gpus, cluster.hides_jobs)
        try:
            self._jobs.folder.create()
            spool = Path(settings.watcher.spool_dir, node)
            self._uplink = Uplink(Dispatcher(settings, 10), spool, self._problems)
        except OSError as error:
            raise ColoError(f"{error}; run the watcher as the user that slurmd runs as") from error
        self._disk_fault: str | None = None
        self._retry_s: dict[int, float] = {}
        self._report_now = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._claim = ExitStack()  # the lock, and the hooks' socket

    async def run(self) -> None:
        daemons = self._jobs.daemons
        with self._claim:
            self._lock()
            environment.share_client(self._jobs.folder)
            self._jobs.adopt()
            await daemons.sweep()
            await self._listen()
            log.info("watching %d GPUs on %s", len(self._jobs.gpus()), self._node)
            async with self._sessions, self._metrics, self._tasks as tasks:
                await self._sample()
                tasks.create_task(_repeat(self._sample, self._settings.sample_s))
                tasks.create_task(_repeat(self._report, self._settings.report_s, self._report_now))
                if self._settings.preload and self._jobs.shares:
                    tasks.create_task(_repeat(self._prove, _PROVE_S))
                if self._settings.swap_mib:
                    tasks.create_task(_repeat(self._cycle.swap, _SWAP_S, self._cycle.swap_now))
                tasks.create_task(_repeat(self._check, _CHECK_S))
                tasks.create_task(_repeat(lambda: daemons.check(only_broken=True), _MEND_S))

    def _lock(self) -> None:
        lock = self._claim.enter_context(self._jobs.folder.lock.open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ColoError(f"a watcher for {self._node} runs already; stop it first") from error

    async def _listen(self) -> None:
        path = self._jobs.folder.hook_socket
        path.unlink(missing_ok=True)
        self._claim.callback((await asyncio.start_unix_server(self._serve_hook, path)).close)
        path.chmod(0o600)
        if self._settings.swap_mib:
            self._jobs.folder.swaps.touch()
        else:
            self._jobs.folder.swaps.unlink(missing_ok=True)

    async def _restore(self) -> None:
        """After a tmp cleaner or an admin has deleted run_dir, or a part of it."""
        log.warning("files under %s were deleted; making them again", self._settings.run_dir)
        self._claim.close()
        self._jobs.folder.create()
        self._lock()
        self._sessions.listen()
        await self._listen()
        self._start(self._check())

    def _gives_preload(self) -> bool:
        return self._settings.preload and not self._proof.objection()

    def _swap_mib(self) -> int:
        return self._settings.swap_mib and self._settings.swap_mib * (
            not self._proof.swap_objection()
        )

    def _idle_gpus(self) -> list[str]:
        taken = {uuid for job in self._jobs.jobs.values() for uuid in job.uuids}
        return [
            uuid
            for uuid, reading in self._sampler.readings.items()
            if not (uuid in taken or reading.problem)
        ]

    async def _prove(self) -> None:
        await self._proof.attempt(self._idle_gpus)

    def _changed(self) -> None:
        self._proof.give_way(self._idle_gpus())
        self._sessions.sync(self._jobs.tenants())
        self._report_now.set()

    async def _ended(self, job: NodeJob) -> None:
        await _guarded(self._cycle.job_ended(job))
        await asyncio.to_thread(retire.explain_no_gpu, job)

    def _finished(self, run: Run) -> None:
        self._uplink.queue(run)
        self._report_now.set()

    async def _serve_hook(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The prolog and epilog send a job's id. The plugin adds a step's pid, kind and status."""
        try:
            with suppress(ValueError, ConnectionError):
                match (await reader.readline()).split():
                    case [raw_id]:
                        await self._settle(int(raw_id))
                    case [raw_id, pid, kind, *status]:
                        batch = kind == b"batch"
                        if batch and (job := self._jobs.jobs.get(int(raw_id))):
                            await _guarded(
                                self._cycle.script_ended(job, succeeded=status == [b"0"])
                            )
                        await self._endings.step_ended(int(raw_id), int(pid), batch=batch)
                        writer.write(b"\n")
        finally:
            writer.close()

    async def _settle(self, raw_id: int) -> None:
        if not await _guarded(self._jobs.settle(raw_id), f"job {raw_id}: "):
            self._retry_s[raw_id] = time.monotonic() + _RETRY_S

    async def _sample(self) -> None:
        preloads = self._sessions.preloads
        if not self._jobs.folder.intact() or (preloads and not preloads.intact()):
            await self._restore()
        self._jobs.restore()
        await self._cycle.step()
        now_s = time.monotonic()
        self._retry_s = {raw_id: at_s for raw_id, at_s in self._retry_s.items() if at_s > now_s}
        for raw_id in self._jobs.unsettled() - self._retry_s.keys():
            self._tasks.create_task(self._settle(raw_id))
        for raw_id in self._endings.due():
            self._start(self._endings.follow(raw_id))

    def _start(self, work: Awaitable[None]) -> Awaitable[bool]:
        return self._tasks.create_task(_guarded(work))

    async def _check(self) -> None:
        await self._jobs.daemons.check(only_broken=False)
        await self._jobs.refresh()

    async def _report(self) -> None:
        fault = self._disk_fault = await asyncio.to_thread(write_fault, self._jobs.folder.jobs)
        self._problems.note("run_dir", fault and f"{fault}; no --colo job comes until it has room")
        self._problems.check_clock()
        if self._settings.preload and self._jobs.shares:
            why = self._proof.objection()
            self._problems.note("the preload", why and f"jobs run without the preload: {why}")
            why = self._proof.swap_objection() if self._settings.swap_mib and not why else None
            self._problems.note("swapping", why and f"no job is swapped: {why}")
        limits = status.can_limit(self._jobs, preload=self._gives_preload())
        self._problems.note("MPS", None if limits else _UNLIMITED)
        hung = self._sampler.hangs()
        self._problems.note("NVML", "NVML hangs; check the driver" if hung else None)
        now_s = time.monotonic()
        fresh = [job for job in self._jobs.jobs.values() if job.unreported]
        named = filter(None, (run_of(job, self._node, now_s) for job in fresh))
        runs = [thin(run, _RUNNING_SAMPLES) for run in named]
        report = NodeReport(
            self._node, self._gpus(), runs, [], [*self._problems.current().values()]
        )
        if await asyncio.to_thread(self._uplink.send, report):
            for job in fresh:
                job.unreported = False
            for job in self._jobs.jobs.values():
                # The dispatcher's word may be about the job's run before.
                if job.lease_s and time.time() - job.record.usage.started_s >= job.lease_s:
                    job.recalled = self._uplink.recalled.get(job.record.slurm.job_id)

    def _gpus(self) -> list[GpuStatus]:
        return status.gpus(
            self._jobs,
            self._sampler,
            self._sessions,
            usable=not self._disk_fault,
            preload=self._gives_preload(),
            swap_mib=self._swap_mib(),
        )


async def _guarded(work: Awaitable[None], subject: str = "") -> bool:
    """One odd job or reading must not end the watch over the others."""
    try:
        await work
    except Exception as error:
        log.warning("%s%s", subject, error, exc_info=not isinstance(error, ColoError | OSError))
        return False
    return True


async def _repeat(
    action: Callable[[], Awaitable[None]], period_s: float, wake: asyncio.Event | None = None
) -> None:
    wake = wake or asyncio.Event()
    while True:
        wake.clear()
        await _guarded(action())
        with suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), period_s)
