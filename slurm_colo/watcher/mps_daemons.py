"""The node's MPS daemons: one for each user and set of GPUs, for as long as a job needs it."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ColoError
from slurm_colo.watcher import joblog
from slurm_colo.watcher.job import NodeJob


@dataclass
class _Entry:
    name: str
    gpus: list[Device]
    daemon: MpsDaemon
    jobs: dict[int, NodeJob] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    problem: str | None = None
    broken: bool = False  # it had started, and has failed since


class Daemons:
    def __init__(self, program: str, folder: Path) -> None:
        self._program, self._folder = program, folder
        self._entries: dict[str, _Entry] = {}
        self._problems = Problems()

    def of(self, job: NodeJob) -> MpsDaemon:
        return self._entry(job).daemon

    def problem(self, gpu: Device) -> str | None:
        return next(
            (e.problem for e in self._entries.values() if e.problem and gpu in e.gpus), None
        )

    def broken(self, gpu: Device) -> bool:
        return any(entry.broken and gpu in entry.gpus for entry in self._entries.values())

    def adopt(self, job: NodeJob) -> None:
        self._entry(job).jobs[job.record.slurm.raw_id] = job

    async def acquire(self, job: NodeJob) -> None:
        self.adopt(job)
        entry = self._entry(job)
        async with entry.lock:
            if entry.broken:
                await self._mend(entry)
            else:
                await self._check(entry)  # a start alone would hide a crash from the neighbours
            try:
                await asyncio.to_thread(entry.daemon.start)
            except ColoError as error:
                self._note(entry, f"MPS cannot start: {error}")
                raise
            if not entry.broken:
                self._note(entry, None)

    async def release(self, job: NodeJob) -> None:
        entry = self._entry(job)
        entry.jobs.pop(job.record.slurm.raw_id, None)
        async with entry.lock:
            if entry.jobs:
                await self._check(entry)  # a client that was killed can fault its server
            else:
                await asyncio.to_thread(entry.daemon.stop)
                entry.broken = False
                self._note(entry, None)

    async def check(self, *, only_broken: bool) -> None:
        for entry in list(self._entries.values()):
            if entry.jobs and (entry.broken or not only_broken):
                async with entry.lock:
                    await self._check(entry)

    async def sweep(self) -> None:
        """Stop the daemons that a watcher left when it died in the middle of a prolog or epilog."""
        for directory in self._folder.iterdir():
            if directory.name not in self._entries:
                uid = int(directory.name.rpartition("-")[2])
                await asyncio.to_thread(MpsDaemon(self._program, directory, "", uid).stop)

    def _entry(self, job: NodeJob) -> _Entry:
        gpus, uid = job.record.gpus, job.record.slurm.uid
        name = f"{'_'.join(str(gpu.index) for gpu in gpus)}-{uid}"
        if name not in self._entries:
            uuids = ",".join(gpu.uuid for gpu in job.record.served or gpus)
            daemon = MpsDaemon(self._program, self._folder / name, uuids, uid)
            self._entries[name] = _Entry(name, gpus, daemon)
        return self._entries[name]

    async def _check(self, entry: _Entry) -> None:
        attached = [job for job in entry.jobs.values() if job.record.mps]
        if not attached:
            return
        problem = await asyncio.to_thread(entry.daemon.problem)
        if problem and not entry.broken:
            for job in attached:
                line = f"{problem}. GPU work of this job may have failed; if so, submit it again"
                await asyncio.to_thread(joblog.append, job.record.slurm, line)
        entry.broken = problem is not None
        self._note(entry, problem)
        if problem:
            await self._mend(entry)

    async def _mend(self, entry: _Entry) -> None:
        """Replace the daemon, but never under a process that still has work on the GPU."""
        if await asyncio.to_thread(entry.daemon.problem):  # it may only have been slow
            try:
                if not any(job.gpu_pids for job in entry.jobs.values() if job.record.mps):
                    await asyncio.to_thread(entry.daemon.stop)
                await asyncio.to_thread(entry.daemon.start)
            except ColoError:
                return
            if await asyncio.to_thread(entry.daemon.problem):
                return
        entry.broken = False
        self._note(entry, None)

    def _note(self, entry: _Entry, problem: str | None) -> None:
        entry.problem = problem
        subject = f"MPS {entry.name}"  # GPUs, then uid
        self._problems.note(subject, problem and f"{subject}: {problem}")
