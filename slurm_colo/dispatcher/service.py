"""The dispatcher's loop and routes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher import exporter
from slurm_colo.dispatcher.api import Api, Caller
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history_routes import add_history_routes
from slurm_colo.dispatcher.reports import Reports
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import Decide, NodeReport, Status, Waiting
from slurm_colo.scheduler.cycle import Binder, Outcome
from slurm_colo.slurm.native import connect

log = logging.getLogger(__name__)

_STALLED_S = 300  # a tick that takes this long has hung
_REST_S = 0.05  # between ticks however often we are woken, to spare slurmctld


class DispatcherService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = connect()
        self._store = Store(Path(settings.history.path), settings.history)
        self._reports = Reports(settings.watcher.report_s)
        self._problems = Problems()
        self._demands = Demands(
            self._cluster, self._store, settings.history.min_run_s, self._problems
        )
        self._binder = Binder(settings, self._cluster, self._demands)
        self._outcome = Outcome()
        self._ticked_s = time.monotonic()
        self._asked: set[int] = set()
        self._wake = asyncio.Event()
        self._next_tick = asyncio.Event()

    async def run(self) -> None:
        api = Api(self._settings.slurm.munge_socket)
        api.add("report", NodeReport, self._report)
        api.add("decide", Decide, self._decide)
        api.add("status", type(None), self._status)
        api.add("ping", type(None), self._ping)
        add_history_routes(api, self._store, self._demands.history_changed)
        metrics = exporter.exporting(
            self._settings.export,
            lambda: self._status(Caller(0), None),
            lambda: [node.name for node in self._outcome.nodes],
            self._problems.current,
        )
        address = self._settings.dispatcher
        try:
            async with api.serving(address.host, address.port), metrics:
                log.info("listening on %s:%d", address.host, address.port)
                with suppress(ColoError):
                    await self._use_history(self._store.check)
                await self._loop()
        finally:
            self._store.close()

    async def _loop(self) -> None:
        configured = False
        while True:
            self._wake.clear()
            this_tick, self._next_tick = self._next_tick, asyncio.Event()
            asked, self._asked = self._asked, set()
            self._problems.check_clock()
            try:
                if not configured:
                    self._binder.hides_jobs = await asyncio.to_thread(self._cluster.hides_jobs)
                if self._settings.slurm.partition:  # without one, the site only observes
                    states = self._reports.heard()
                    self._outcome = await asyncio.to_thread(self._binder.tick, states, asked)
                self._problems.note("slurm", None)
                configured = True
            except ColoError as error:
                self._problems.note("slurm", f"no job is being placed: {error}")
                configured = False
            self._ticked_s = time.monotonic()
            this_tick.set()
            await asyncio.sleep(_REST_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._settings.dispatcher.tick_s)

    async def _use_history(self, action: Callable[[], None]) -> None:
        try:
            await asyncio.to_thread(action)
        except ColoError as error:
            self._problems.note("history", str(error))
            raise
        self._problems.note("history", None)

    def _ping(self, caller: Caller, _: None) -> None:
        if time.monotonic() > self._ticked_s + self._settings.dispatcher.tick_s + _STALLED_S:
            raise ColoError("the dispatcher has stopped placing jobs; restart it")

    async def _report(self, caller: Caller, report: NodeReport) -> None:
        if not caller.is_admin:
            raise ColoError("only a node's watcher may report; it runs as root")
        if self._reports.take(report) and self._outcome.waiting:
            self._wake.set()
        if report.finished:
            await self._use_history(lambda: self._store.add(report.finished))
            self._demands.history_changed()

    async def _decide(self, caller: Caller, request: Decide) -> str:
        """The wrapper's line. It is empty unless the job is the caller's, and in the pool."""
        self._asked.add(request.job_id)
        self._wake.set()
        await self._next_tick.wait()
        if fault := self._problems.current().get("slurm"):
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
                job.submit_s,
            )
            for job in outcome.jobs
            if job.pending and job.job_id not in started and visible(job.uid)
        ]
        problems = list(self._problems.current().values())
        for node in outcome.nodes:
            if node.name not in states:
                problems.append(f"{node.name} has no watcher reporting")
            elif lost := node.pool_gpus - {gpu.index for gpu in states[node.name].gpus}:
                problems.append(f"{node.name}: NVML does not list GPU {min(lost)}")
        problems += [f"{name}: {text}" for name in states for text in states[name].problems]
        pool_gpus = [gpu for name in pool & states.keys() for gpu in states[name].gpus]
        return Status(gpus, waiting, problems, exporter.totals(pool_gpus, len(outcome.waiting)))
