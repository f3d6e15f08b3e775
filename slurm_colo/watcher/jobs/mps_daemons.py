"""The node's MPS daemons: one for each job, for as long as it runs.

A client that crashes or is killed can fail every other client of its server. So only jobs that give
--colo-mps=shared have one in common, for each user and set of GPUs.
"""

import asyncio
import itertools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.mps import (
    AbsentError,
    BusyError,
    HungError,
    MpsDaemon,
    MpsError,
    ServerError,
)
from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob

_HUNG_UP = (
    "this job's nvidia-cuda-mps-control blocked its MPS daemon, and was "
    "ended; --colo starts and stops MPS for you, so remove those lines, or add --colo-mps=no"
)


@dataclass
class _Entry:
    name: str
    daemon: MpsDaemon
    jobs: dict[int, NodeJob] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    problem: str | None = None
    fault: MpsError | None = None  # it had started, and has failed since

    @property
    def attached(self) -> list[NodeJob]:
        return [job for job in self.jobs.values() if job.record.mps.attached]


class Daemons:
    def __init__(self, program: str, folder: Path) -> None:
        self._program, self._folder = program, folder
        self._entries: dict[str, _Entry] = {}
        self._problems = Problems()

    def installed(self) -> bool:
        return bool(shutil.which(self._program))

    def of(self, job: NodeJob) -> MpsDaemon | None:
        entry = self._entries.get(job.daemon_name)
        return entry.daemon if entry and job.record.mps.attached else None

    def problem(self, gpu_uuid: str) -> str | None:
        return next((entry.problem for entry in self._on(gpu_uuid) if entry.problem), None)

    def broken(self, gpu_uuid: str) -> bool:
        """Whether the fault may be the GPU's own, so that another daemon would not help."""
        return any(isinstance(entry.fault, ServerError) for entry in self._on(gpu_uuid))

    def server_pids(self) -> set[int]:
        return {pid for entry in self._entries.values() for pid in entry.daemon.servers}

    def own_server_pids(self, job: NodeJob) -> set[int]:
        """NVML counts the work of a server's clients as the server's."""
        entry = self._entries.get(job.daemon_name) if job.record.mps.attached else None
        others = entry and any(each.gpu_pids for each in entry.attached if each is not job)
        return set(entry.daemon.servers) if entry and not others else set()

    def adopt(self, job: NodeJob) -> None:
        self._entry(job).jobs[job.record.slurm.raw_id] = job

    async def acquire(self, job: NodeJob) -> None:
        """Join a daemon that works. One that cannot be replaced yet is left to its own jobs."""
        for job.record.mps.generation in itertools.count():
            entry = self._entry(job)
            async with entry.lock:
                if not entry.jobs:
                    entry.daemon = self._daemon(job)
                elif not entry.fault:
                    await self._check(entry)  # a start alone would hide a crash from the neighbours
                if entry.fault or entry.daemon.gpu_uuids != job.served_uuids:
                    continue
                self.adopt(job)
                try:
                    if not entry.attached:
                        await asyncio.to_thread(entry.daemon.start)
                except MpsError as error:
                    self._note(entry, f"MPS cannot start: {error}")
                    raise
                job.record.mps.attached = True
                self._note(entry, None)
                return

    async def release(self, job: NodeJob) -> None:
        entry = self._entry(job)
        async with entry.lock:
            entry.jobs.pop(job.record.slurm.raw_id, None)
            if entry.attached:
                await self._check(entry)  # a client that was killed can fault its server
                return
            await asyncio.to_thread(entry.daemon.stop)
            if entry.fault or not entry.jobs:
                entry.fault = None
                self._note(entry, None)
            if job.record.mps.own_server:
                del self._entries[entry.name]

    async def check(self, *, only_broken: bool) -> None:
        for entry in list(self._entries.values()):
            if entry.fault or not only_broken:
                async with entry.lock:
                    await self._check(entry)

    async def sweep(self) -> None:
        """Stop the daemons that a watcher left when it died in the middle of a prolog or epilog."""
        for directory in self._folder.iterdir():
            if directory.name not in self._entries:
                uid = int(directory.name.rpartition("-")[2])
                await asyncio.to_thread(MpsDaemon(self._program, directory, "", uid).stop)

    def _on(self, gpu_uuid: str) -> list[_Entry]:
        entries = self._entries.values()
        return [e for e in entries if any(gpu_uuid in job.uuids for job in e.jobs.values())]

    def _daemon(self, job: NodeJob) -> MpsDaemon:
        directory = self._folder / job.daemon_name
        return MpsDaemon(self._program, directory, job.served_uuids, job.record.slurm.uid)

    def _entry(self, job: NodeJob) -> _Entry:
        if (name := job.daemon_name) not in self._entries:
            self._entries[name] = _Entry(name, self._daemon(job))
        return self._entries[name]

    async def _check(self, entry: _Entry) -> None:
        if not entry.attached:
            return
        callers = [(job, set(job.pids)) for job in entry.attached]  # before our own call
        fault = await asyncio.to_thread(entry.daemon.problem)
        if isinstance(fault, BusyError | HungError):
            blockers = [job for job, pids in callers if entry.daemon.hang_up_on(pids)]
            for job in blockers:
                await asyncio.to_thread(joblog.append, job, _HUNG_UP)
            if blockers:
                fault = await asyncio.to_thread(entry.daemon.problem)
                if isinstance(fault, HungError):
                    fault = HungError(f"job {blockers[0].record.slurm.job_id} told MPS to quit")
        if fault and not entry.fault:
            self._note(entry, str(fault))
            for job in () if isinstance(fault, BusyError) else entry.attached:
                line = f"{fault}. GPU work of this job may have failed; if so, submit it again"
                await asyncio.to_thread(joblog.append, job, line)
        entry.fault = fault and await self._mend(entry, fault)
        if not entry.fault:
            self._note(entry, None)
            await asyncio.to_thread(entry.daemon.trim_logs)

    async def _mend(self, entry: _Entry, fault: MpsError) -> MpsError | None:
        """Replace the daemon, but never under a process that still has work on the GPU."""
        if isinstance(fault, BusyError):
            return fault
        if not any(job.gpu_pids for job in entry.attached):
            await asyncio.to_thread(entry.daemon.stop)
        elif not isinstance(fault, AbsentError):
            return fault
        try:
            await asyncio.to_thread(entry.daemon.start)
        except MpsError as error:
            return error
        return None

    def _note(self, entry: _Entry, problem: str | None) -> None:
        entry.problem = problem
        subject = f"MPS {entry.name}"
        self._problems.note(subject, problem and f"{subject}: {problem}")
