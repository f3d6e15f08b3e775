"""The watcher's one handle on SLO control."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Role, ServiceStatus, SloStatus
from slurm_colo.slo.controller import Controller, MakeLaw
from slurm_colo.slo.latency import Tally
from slurm_colo.watcher.apply.hold.base import Method
from slurm_colo.watcher.apply.hold.holder import Holder, Patrol
from slurm_colo.watcher.apply.hold.signals import Signals
from slurm_colo.watcher.job_view import Host, JobView
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.inference import Inference
from slurm_colo.watcher.sessions.job_socket import Inbox, JobSocket
from slurm_colo.watcher.sessions.pipeline import Pipeline
from slurm_colo.watcher.sessions.registry import Registry
from slurm_colo.watcher.sessions.server import Server
from slurm_colo.watcher.sessions.session import Session
from slurm_colo.watcher.sessions.trainer import Trainer

_LONGEST_STALL_S = 60  # of a rank; PyTorch gives up on NCCL after ten minutes


class Sessions:
    """Within `async with`, serves the job socket and controls each GPU. Leaving resumes all."""

    def __init__(
        self,
        settings: ControlSettings,
        host: Host,
        socket_path: Path,
        law: MakeLaw | None = None,
        preload_socket: Path | None = None,
    ) -> None:
        """`law` replaces the one in the settings, for benchmarks."""
        self.preloads: Registry | None = None
        if preload_socket:
            self.preloads = Registry(preload_socket, host.job_of, self._gpu_busy, self._pipeline_of)
        self._law = law
        self._settings = settings
        self._host = host
        self._socket_path = socket_path
        self._jobs: dict[int, Session] = {}
        self._gpus: dict[str, GpuLoop] = {}
        self._socket: JobSocket | None = None

    async def __aenter__(self) -> Self:
        self.listen()
        self._patrol = Patrol()
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for job in self._jobs.values() for task in job.tasks]
        self.sync([])
        if self._socket:
            self._socket.close()
        if self.preloads:
            self.preloads.close()
        self._patrol.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    def listen(self) -> None:
        """Call it again if the socket's file was deleted. Connections that are open stay so."""
        old, self._socket = self._socket, None
        if old:
            old.close()
        self._socket = JobSocket(self._socket_path, self._inbox_of)
        if self.preloads:
            self.preloads.listen()

    def allow_holds_for(self, duration_s: float) -> None:
        """Once this is called, every job runs freely unless it is called again in time."""
        self._patrol.until_s = time.monotonic() + duration_s

    def sync(self, tenants: Sequence[JobView]) -> None:
        """Say who is on the node now. A job that is gone is resumed and forgotten."""
        current = {tenant.job_id: tenant for tenant in tenants}
        for job_id, job in list(self._jobs.items()):
            if job_id not in current or current[job_id].gpu_uuids != job.tenant.gpu_uuids:
                self._jobs.pop(job_id).close()
        for uuid in self._gpus.keys() - {uuid for tenant in tenants for uuid in tenant.gpu_uuids}:
            self._gpus.pop(uuid).close()
        for job_id in current.keys() - self._jobs.keys():
            self._jobs[job_id] = self._admit(current[job_id])
        for job_id, job in self._jobs.items():
            job.update(current[job_id])
        if self.preloads:
            self.preloads.sync(tenants)
        for gpu in self._gpus.values():
            gpu.decide()
            gpu.log_changes()
        for job in self._jobs.values():
            job.report()

    def holder(self, job_id: int) -> Holder | None:
        job = self._jobs.get(job_id)
        return job.holder if job else None

    def paused_s(self, job_id: int) -> float:
        job = self._jobs.get(job_id)
        return job.holder.held_s if job else 0.0

    def paused_pct(self, job_id: int) -> float:
        """Over the last half minute."""
        job = self._jobs.get(job_id)
        return job.holder.held_pct if job else 0.0

    def slo(self, job_id: int) -> SloStatus | None:
        job = self._jobs.get(job_id)
        return job.status() if isinstance(job, Server) else None

    def service(self, job_id: int) -> ServiceStatus | None:
        job = self._jobs.get(job_id)
        return job.service() if isinstance(job, Inference) else None

    def take_latencies(self, job_id: int) -> Tally | None:
        """Those since the last call."""
        job = self._jobs.get(job_id)
        return job.gpus[0].controller.take_latencies(job_id) if isinstance(job, Server) else None

    def ever_on_time(self, job_id: int) -> bool:
        job = self._jobs.get(job_id)
        return isinstance(job, Server) and bool(job.attainment().within_pct)

    def take_busy_pct(self, job_id: int) -> float | None:
        """Of a protected trainer, since the last call."""
        pipeline = self._pipeline_of(job_id)
        return pipeline.take_busy_pct() if pipeline else None

    def out_of_credit(self, job_id: int) -> bool:
        """Whether it has been held for as long as its time limit may be raised."""
        job = self._jobs.get(job_id)
        return isinstance(job, Trainer) and job.out_of_credit

    def _admit(self, tenant: JobView) -> Session:
        for uuid in set(tenant.gpu_uuids) - self._gpus.keys():
            self._gpus[uuid] = GpuLoop(Controller(self._settings, self._law))
        gpus = [self._gpus[uuid] for uuid in tenant.gpu_uuids]
        host, settings = self._host, self._settings
        if tenant.nodes * len(gpus) > 1:
            settings = replace(settings, max_pause_s=min(settings.max_pause_s, _LONGEST_STALL_S))
        method: Callable[[int], Method] = Signals
        if self.preloads:
            method = partial(self.preloads.gate, tenant.job_id)
        holder = Holder(
            tenant.job_id, host.job_of, tenant.time_held, settings, self._patrol, method
        )
        if tenant.options.slo:
            return Server(tenant, gpus, host, holder, tenant.options.slo, settings)
        return (Trainer if tenant.options.role is Role.TRAIN else Inference)(
            tenant, gpus, host, holder
        )

    def _gpu_busy(self, job_id: int, busy: bool | None) -> None:
        if isinstance(job := self._jobs.get(job_id), Server):
            job.gpu_busy(busy)

    def _pipeline_of(self, job_id: int) -> Pipeline | None:
        job = self._jobs.get(job_id)
        return job.pipeline if isinstance(job, Trainer) and job.tenant.lends_bubbles else None

    def _inbox_of(self, pid: int, uid: int) -> Inbox | None:
        job_id = self._host.job_of(pid)
        job = None if job_id is None else self._jobs.get(job_id)
        # The caller may have exited and its pid gone to another's job, but its uid stays.
        return job.inbox if job and job.tenant.uid == uid else None
