"""The dispatcher's loop, which observes, schedules and applies, and its routes."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher import exporter
from slurm_colo.dispatcher.api import Api, Caller
from slurm_colo.dispatcher.apply import Applier
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history import History
from slurm_colo.dispatcher.history_routes import add_history_routes
from slurm_colo.dispatcher.jobstats import Jobstats
from slurm_colo.dispatcher.limits import LimitsFile
from slurm_colo.dispatcher.observe import Observer, is_among
from slurm_colo.dispatcher.reasons import Reasons
from slurm_colo.dispatcher.reports import Reports
from slurm_colo.dispatcher.status import Outcome
from slurm_colo.dispatcher.stops import change_stops, read_stops
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import (
    Decide,
    NodeReport,
    Receipt,
    SiteInfo,
    Status,
    Stops,
    StopSharing,
)
from slurm_colo.scheduler.actions import Bind, Release, Wait
from slurm_colo.scheduler.cycle import Scheduler
from slurm_colo.scheduler.snapshot import Failure, NodeState
from slurm_colo.slurm.cluster import Cluster

log = logging.getLogger(__name__)

_STALLED_S = 300  # a tick that takes this long has hung
_REST_S = 0.05  # between ticks however often we are woken, to spare slurmctld


class DispatcherService:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings = settings
        self._problems = Problems()
        self._reports = Reports(settings.watcher.report_s)
        self.history = History(settings.history, self._problems)
        self._observer = Observer(settings, cluster)
        self._demands = Demands(cluster, self.history, settings.history.min_run_s)
        self._scheduler = Scheduler(settings)
        self._applier = Applier(settings, cluster)
        self._limits = LimitsFile(Path(settings.history.path).parent)
        self._stops_path = Path(settings.history.path).with_name("stops.json")
        self._observer.stops = read_stops(self._stops_path)
        self._jobstats = Jobstats()
        self._reasons = Reasons(cluster)
        self._failures: list[Failure] = []
        self._outcome = Outcome()
        self._ticked_s = time.monotonic()
        self._asked: set[int] = set()
        self._wake = asyncio.Event()
        self._next_tick = asyncio.Event()

    def tick(self, states: Mapping[str, NodeState], asked: Collection[int] = ()) -> Outcome:
        snapshot = self._observer.observe(states, asked, self._failures)
        self._demands.refresh(snapshot)
        actions = self._scheduler.schedule(snapshot, self._demands, time.monotonic)
        self._limits.update(snapshot, self._scheduler.quotas.shared_limits())
        self._jobstats.note((each.job for each in snapshot.jobs), snapshot.now_s)
        self._failures = self._applier.apply(actions)
        # A task that was just bound has split its array's record, so that is told next time.
        split = {action.job.raw_id for action in actions if isinstance(action, Bind | Release)}
        waits = (a for a in actions if isinstance(a, Wait) and a.job.raw_id not in split)
        self._reasons.tell(waits, snapshot)
        return Outcome.of(snapshot, actions, self._failures, self._scheduler.pool.reserved_mib())

    async def run(self) -> None:
        api = Api(self._settings.slurm.munge_socket, lambda: self._observer.site.operators)
        api.add("report", NodeReport, self._report)
        api.add("decide", Decide, self._decide)
        api.add("status", type(None), self._status)
        api.add("site", type(None), self._site)
        api.add("stop", StopSharing, self._stop)
        api.add("ping", type(None), self._ping)
        add_history_routes(api, self.history.store, self.history.changed)
        metrics = exporter.exporting(
            self._settings.export,
            lambda: self._status(Caller(0), None),
            lambda: [node.name for node in self._outcome.nodes if not node.asleep],
            self._problems.current,
            self.history.savings,
            self.history.harms,
            lambda: "nodes" not in self._observer.site.private,
        )
        address = self._settings.dispatcher
        try:
            async with api.serving(address.host, address.port), metrics:
                log.info("listening on %s:%d", address.host, address.port)
                await self.history.add(())
                await self._loop()
        finally:
            self.history.close()

    async def _loop(self) -> None:
        # Its own thread: `colo history` calls that wait for a locked file can fill the others.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while True:
            self._wake.clear()
            this_tick, self._next_tick = self._next_tick, asyncio.Event()
            asked, self._asked = self._asked, set()
            self._problems.check_clock()
            try:
                states = self._reports.heard()
                self._outcome = await loop.run_in_executor(thread, self.tick, states, asked)
                self._problems.note("slurm", None)
                self._problems.note("tick", None)
                if self._scheduler.unfinished and not self._failures:
                    self._wake.set()
            except ColoError as error:
                self._problems.note("slurm", f"no job is being placed: {error}")
            except Exception as error:  # a fault of ours, which the next tick may not meet
                problem = f"no job is being placed: {error!r:.200}; report this fault, with the log"
                if self._problems.current().get("tick") != problem:
                    log.exception("a tick failed")
                self._problems.note("tick", problem)
            self._ticked_s = time.monotonic()
            this_tick.set()
            await asyncio.sleep(_REST_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._settings.dispatcher.tick_s)

    def _ping(self, caller: Caller, _: None) -> None:
        if time.monotonic() > self._ticked_s + self._settings.dispatcher.tick_s + _STALLED_S:
            raise ColoError("the dispatcher has stopped placing jobs; restart it")

    async def _report(self, caller: Caller, report: NodeReport) -> Receipt:
        if not caller.is_admin:
            raise ColoError("only a node's watcher may report; it runs as root")
        if self._reports.take(report) and self._outcome.waiting:
            self._wake.set()
        stored = not report.finished or await self.history.add(report.finished)
        recalled = {e.job.job_id: e.why for e in self._outcome.recalls if e.node == report.node}
        return Receipt([run.run_id for run in report.finished if stored], recalled)

    async def _decide(self, caller: Caller, request: Decide) -> str:
        self._asked.add(request.job_id)
        self._wake.set()
        await self._next_tick.wait()
        problems = self._problems.current()
        if fault := problems.get("slurm") or problems.get("tick"):
            raise ColoError(fault)
        return self._outcome.line(
            request.job_id, lambda uid: caller.sees_all or uid == caller.uid, self._private(caller)
        )

    def _status(self, caller: Caller, _: None) -> Status:
        private = self._private(caller)

        def visible(uid: int) -> bool:
            return uid == caller.uid or "jobs" not in private

        faults = self._problems.current().values()
        return self._outcome.status(self._reports.heard(), faults, visible, private)

    def _site(self, caller: Caller, _: None) -> SiteInfo:
        settings, private, stops = self._settings, self._private(caller), self._observer.stops
        partitions = {name for node in self._outcome.nodes for name in node.partitions}
        allowed = settings.access.slo_users
        return SiteInfo(
            shares=bool(settings.slurm.partition),
            partitions=[]
            if "partitions" in private
            else sorted(partitions - {settings.slurm.partition}),
            mixed=settings.slurm.mixed,
            by_default=list(settings.slurm.share_by_default),
            lend=settings.slurm.lend,
            preload=settings.watcher.preload,
            share_with=settings.access.share_with,
            may_set_slo=allowed is None or is_among(caller.uid, allowed),
            stops=Stops(
                stops.everywhere,
                frozenset() if "nodes" in private else stops.nodes,
                frozenset() if "accounts" in private else stops.accounts,
                stops.submissions,
            ),
        )

    async def _stop(self, caller: Caller, request: StopSharing) -> Stops:
        """It answers once a tick has begun with the change, so none after it can miss it."""
        if not caller.sees_all:
            raise ColoError("only Slurm's operators and admins may stop or resume sharing")
        known = {node.name for node in self._outcome.nodes}
        if strangers := set() if request.resume else request.stops.nodes - known:
            raise ColoError(f"no GPU is shared on {min(strangers)[:60]!r}; see `colo-status`")
        self._observer.stops = change_stops(self._stops_path, self._observer.stops, request)
        log.info(
            "uid %d has changed where sharing is stopped: %s", caller.uid, self._observer.stops
        )
        self._wake.set()
        await self._next_tick.wait()
        return self._observer.stops

    def _private(self, caller: Caller) -> Collection[str]:
        return () if caller.sees_all else self._observer.site.private
