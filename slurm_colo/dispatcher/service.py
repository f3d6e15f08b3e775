"""The dispatcher's loop and routes."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.dispatcher.api import Api, Caller
from slurm_colo.dispatcher.binder import Binder, Outcome
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history_routes import add_history_routes
from slurm_colo.dispatcher.reports import Reports
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError
from slurm_colo.protocol import Decide, NodeReport, Status, Waiting
from slurm_colo.slurm.cluster import Cluster

log = logging.getLogger(__name__)

_REST_S = 0.05  # between ticks however often we are woken, to spare slurmctld


class DispatcherService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = Cluster()
        self._store = Store(Path(settings.history.path), settings.history)
        self._reports = Reports(settings.watcher.report_s)
        self._demands = Demands(self._cluster, self._store, settings.history.min_run_s)
        self._binder = Binder(settings, self._cluster, self._demands)
        self._outcome = Outcome()
        self._faults: dict[str, str] = {}
        self._wake = asyncio.Event()
        self._next_tick = asyncio.Event()

    async def run(self) -> None:
        api = Api(self._settings.slurm.munge_socket)
        api.add("report", NodeReport, self._report)
        api.add("decide", Decide, self._decide)
        api.add("status", type(None), self._status)
        add_history_routes(api, self._store, self._demands.history_changed)
        address = self._settings.dispatcher
        try:
            async with api.serving(address.host, address.port):
                log.info("listening on %s:%d", address.host, address.port)
                await self._loop()
        finally:
            self._store.close()

    async def _loop(self) -> None:
        configured = False
        while True:
            self._wake.clear()
            this_tick, self._next_tick = self._next_tick, asyncio.Event()
            try:
                if not configured:
                    self._binder.hides_jobs = await asyncio.to_thread(self._cluster.hides_jobs)
                self._outcome = await asyncio.to_thread(self._binder.tick, self._reports.heard())
                self._note("slurm", None)
                configured = True
            except ColoError as error:
                self._note("slurm", f"no job is being placed: {error}")
                configured = False
            this_tick.set()
            await asyncio.sleep(_REST_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._settings.dispatcher.tick_s)

    def _note(self, subject: str, fault: str | None) -> None:
        if fault is None:
            self._faults.pop(subject, None)
        elif self._faults.get(subject) != fault:
            self._faults[subject] = fault
            log.warning("%s", fault)

    async def _report(self, caller: Caller, report: NodeReport) -> None:
        if not caller.is_admin:
            raise ColoError("only a node's watcher may report; it runs as root")
        if self._reports.take(report):
            self._wake.set()
        if report.finished:
            try:
                await asyncio.to_thread(self._store.add, report.finished)
            except ColoError as error:
                self._note("history", str(error))
                raise
            self._note("history", None)
            self._demands.history_changed()

    async def _decide(self, caller: Caller, request: Decide) -> str:
        """The wrapper's line. It is empty unless the job is the caller's, and in the pool."""
        self._wake.set()
        await self._next_tick.wait()
        if fault := self._faults.get("slurm"):
            raise ColoError(fault)
        outcome = self._outcome
        tasks = [
            job.job_id
            for job in outcome.jobs
            if job.array_id == request.job_id and (caller.is_admin or job.uid == caller.uid)
        ]
        lines = [f"job {t} {outcome.placed[t]}" for t in tasks if t in outcome.placed]
        placed = len(lines)
        lines += [f"job {t} waits: {outcome.waiting[t]}" for t in tasks if t in outcome.waiting]
        if len(lines) > 1:
            example = lines[placed] if placed < len(lines) else lines[-1]
            return f"array {request.job_id}: {placed} of {len(lines)} tasks placed; {example}"
        return "".join(lines)

    def _status(self, caller: Caller, _: None) -> Status:
        def visible(uid: int) -> bool:
            return caller.is_admin or uid == caller.uid or not self._binder.hides_jobs

        outcome, states = self._outcome, self._reports.heard()
        pool = {node.name for node in outcome.nodes}
        gpus = [
            replace(gpu, pool=name in pool, jobs=[job for job in gpu.jobs if visible(job.uid)])
            for name, state in sorted(states.items())
            for gpu in state.gpus
        ]
        started = {job.job_id for gpu in gpus for job in gpu.jobs}
        waiting = [
            Waiting(
                job.job_id,
                job.uid,
                job.user,
                job.name,
                outcome.waiting.get(job.job_id) or f"starting; it {outcome.placed[job.job_id]}",
            )
            for job in outcome.jobs
            if job.pending and job.job_id not in started and visible(job.uid)
        ]
        silent = [f"{name} has no watcher reporting" for name in sorted(pool - states.keys())]
        return Status(gpus, waiting, [*self._faults.values(), *silent])
