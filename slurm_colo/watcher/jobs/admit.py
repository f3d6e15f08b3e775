"""What a job is given when its prolog announces it."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

from slurm_colo.config import Settings
from slurm_colo.gpu.mps import MpsError
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import Options
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import read_config
from slurm_colo.slurm.request import read_request
from slurm_colo.watcher.apply import time_credit
from slurm_colo.watcher.jobs import environment, ports
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.jobdir import NodeDir
from slurm_colo.watcher.jobs.mps_daemons import Daemons
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.jobs.record import Record, Usage
from slurm_colo.watcher.observe.recording import Recording
from slurm_colo.watcher.observe.swapping import SwapRecord
from slurm_colo.watcher.site import Site

log = logging.getLogger(__name__)


class Admission:
    def __init__(
        self,
        settings: Settings,
        folder: NodeDir,
        daemons: Daemons,
        devices: Callable[[], Sequence[Device]],
        gives_preload: Callable[[], bool],
        swap_mib: Callable[[], int],
    ) -> None:
        self._gives_preload, self._swap_mib = gives_preload, swap_mib
        self._settings, self._folder, self._daemons = settings, folder, daemons
        self._devices, self._cluster = devices, Cluster()
        self._arriving: dict[int, NodeJob] = {}

    async def admit(
        self, raw_id: int, gpus: Mapping[int, Device], present: Mapping[int, NodeJob]
    ) -> NodeJob | None:
        """`gpus` is by Slurm's numbers. None for a job that cannot be watched."""
        told, began_s = self._folder.beginning(raw_id)
        listed = await asyncio.to_thread(self._cluster.job, raw_id)
        if listed and listed.pinned_gpus:  # Slurm 22.05 tells the prolog only one of them
            told = [str(number) for number in listed.pinned_gpus]
        own = {number: gpu for number, gpu in gpus.items() if str(number) in told}
        if not (listed and own):
            log.warning("ignoring job %d: it has ended, or NVML lacks its GPU %s", raw_id, told)
            return None
        request = read_request(listed.comment)
        started_s = time.time() - (time.monotonic() - began_s)
        usage = Usage(started_s, began_s, Recording(self._settings.history.interval_s))
        record = Record(listed, request, [*own.values()], usage, [*own])
        job = self._arriving[raw_id] = NodeJob(self._folder.job(raw_id), record)
        try:
            if request:
                await self._prepare_sharing(job, request.options, present)
        finally:
            del self._arriving[raw_id]
        return job

    async def _prepare_sharing(
        self, job: NodeJob, options: Options, present: Mapping[int, NodeJob]
    ) -> None:
        record, settings, devices = job.record, self._settings, self._devices()
        given = record.environment
        record.site = Site.read(await asyncio.to_thread(read_config))
        given.naming = Naming.choose(
            settings.watcher.device_names,
            fenced=record.site.fences_gpus,
            mixed=settings.slurm.mixed,
        )
        record.mps.served = given.naming.served(record.gpus, devices)
        models = {device.model for device in devices}
        given.pci_order = given.naming is not Naming.UUIDS and len(models) > 1
        given.threads_pct = options.threads_pct or 100
        record.mps.own_server = not options.shares_server
        time_credit.open_account(record, settings.control.max_credit_pct)
        if job.serves:
            self._give_port(job, [*present.values(), *self._arriving.values()])
        if options.preload and self._gives_preload():
            given.preload = str(settings.setup.preload_path)
            self._allow_swapping(record, options)
        if job.borrows:
            job.expose()
        if (binding := record.slurm.binding) and binding.restarts:
            given.notices.append("sharing had this job requeued, and it starts again here")
        try:
            if options.mps:
                await self._daemons.acquire(job)
        except MpsError as error:
            given.notices.append(f"MPS could not start ({error}), {environment.WITHOUT_MPS}")

    def _allow_swapping(self, record: Record, options: Options) -> None:
        if record.request and record.request.swappable:
            after_s, usual_s = options.swap_after_s, self._settings.watcher.swap_after_s
            record.swap = SwapRecord(self._swap_mib(), usual_s if after_s is None else after_s)

    def _give_port(self, job: NodeJob, jobs: Sequence[NodeJob]) -> None:
        given, taken = job.record.environment, {each.record.environment.port or 0 for each in jobs}
        given.port = ports.free_port(*self._settings.watcher.ports, taken)
        if not given.port:
            given.notices.append("no port is free for COLO_PORT; ask your admin for watcher.ports")
