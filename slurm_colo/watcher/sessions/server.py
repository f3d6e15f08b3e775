"""A job with an SLO: its request events and its scraped metrics go to the controller."""

import asyncio
import bisect
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Endpoint, Slo, SloStatus
from slurm_colo.slo import Attainment, Window
from slurm_colo.watcher.apply.hold.holder import Holder
from slurm_colo.watcher.job_view import Host, JobView
from slurm_colo.watcher.scrape.scraper import Scraper
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.inference import Inference
from slurm_colo.watcher.sessions.job_socket import Peer

log = logging.getLogger(__name__)

_OLDEST_EVENT_S = 5.0
_IDLE_AFTER_S = 30.0
_IDLE_SCRAPE_S, _QUICK_SCRAPE_S = 1.0, 0.02
_SCRAPE_BYTES_PER_S = 1 << 20  # so that a huge page costs its own job precision, not others' CPU
_GAP_EDGES_MS = [0.01 * 1.02**power for power in range(900)]
_NO_SOURCE = "nothing reports requests yet; use --colo-metrics, `colo proxy` or slurm_colo.client"


class Server(Inference):
    def __init__(
        self,
        tenant: JobView,
        gpus: Sequence[GpuLoop],
        host: Host,
        holder: Holder,
        slo: Slo,
        settings: ControlSettings,
    ) -> None:
        super().__init__(tenant, gpus, host, holder)
        self._slo = slo
        self._settings = settings
        self._controllers = [gpu.controller for gpu in gpus]  # each hears everything
        self._sources: set[Peer] = set()  # of request events
        self._gaps_ms: list[float] = []
        self._gaps_sent_s = -math.inf
        self._fault: str | None = None  # why the latest scrape failed
        self._warning: str | None = None
        self._logged_s = self._busy_s = -math.inf
        for gpu in gpus:
            gpu.slo_servers[self.job_id] = tenant.server
            gpu.slo_users[self.job_id] = tenant.uid
            gpu.controller.add_slo(self.job_id, slo, time.monotonic())
        if metrics := tenant.options.metrics:
            self.start(self._scrape(replace(metrics, port=metrics.port or tenant.port or 0)))

    def update(self, tenant: JobView) -> None:
        super().update(tenant)
        for gpu in self.gpus:
            gpu.slo_servers[self.job_id] = tenant.server
            gpu.slo_users[self.job_id] = tenant.uid
        if self._sources and self._times_gaps:
            self._send_gaps()  # even none, which says that the server is idle and not lost

    def status(self) -> SloStatus:
        statuses = [each.status(self.job_id, time.monotonic()) for each in self._controllers]
        # They see the same requests, but any GPU with training left to hold back gives hope.
        shared = [status for status, gpu in zip(statuses, self.gpus, strict=True) if gpu.trainers]
        status = min(shared or statuses, key=lambda status: status.state == "unattainable")
        first = self._why_waiting() if status.state == "waiting" else status.note
        notes = [note for note in (first, self._advice()) if note]
        return replace(status, note="; ".join(notes) or None)

    def attainment(self) -> Attainment:
        return self._controllers[0].attainment(self.job_id)

    def summary(self) -> str:
        record = self.attainment()
        if record.latency_ms is None:
            return f"SLO {self._slo} was not measured: {self._advice() or 'no request finished'}"
        what = "tokens" if self._slo.signal == "itl" else "requests"
        verdict = {True: "met", False: "missed", None: "unknown"}[record.met]
        text = (
            f"SLO {self._slo} {verdict}: {self._slo.statistic} was "
            f"{'about ' if record.estimated else ''}{record.latency_ms:.1f} ms; "
            f"{record.within_pct:.1f}% of {record.requests} {what} were within the target"
        )
        return f"{text}; {self._warning}" if record.estimated and self._warning else text

    def obey(self, peer: Peer, words: list[bytes]) -> None:
        match words:
            case [b"start", name, at] if len(name) <= 20:
                self._sources.add(peer)
                at_s = _when(at)
                for controller in self._controllers:
                    controller.request_started(self.job_id, (peer, name), at_s)
            case [b"token", name, at]:
                for controller in self._controllers:
                    controller.first_token(self.job_id, (peer, name), _when(at))
            case [b"end", name, at]:
                for controller in self._controllers:
                    controller.request_ended(self.job_id, (peer, name), _when(at))
            case [b"fail", name, at]:
                for controller in self._controllers:
                    controller.request_failed(self.job_id, (peer, name), _when(at))
            case [b"drop", name]:
                for controller in self._controllers:
                    controller.request_ended(self.job_id, (peer, name), time.monotonic(), ok=False)
            case [b"endless", name]:
                for controller in self._controllers:
                    controller.request_may_be_endless(self.job_id, (peer, name))
            case [b"itl", *gaps] if self._times_gaps:
                self._gaps_ms += [gap for gap in map(float, gaps) if 0 <= gap < _GAP_EDGES_MS[-1]]
                due = time.monotonic() >= self._gaps_sent_s + self._settings.scrape_s
                if due or len(self._gaps_ms) > 1000:
                    self._send_gaps()
            case _:
                super().obey(peer, words)

    def left(self, peer: Peer) -> None:
        super().left(peer)
        if peer not in self._sources:
            return
        self._sources.remove(peer)
        now_s = time.monotonic()
        for request in [request for request in self._open_requests() if request[0] is peer]:
            for controller in self._controllers:
                controller.request_failed(self.job_id, request, now_s)
        if not self._sources:
            for controller in self._controllers:
                controller.events_lost(self.job_id, now_s)
            self.report()  # the job may be about to end

    def gpu_busy(self, busy: bool | None) -> None:
        for controller in self._controllers:
            controller.gpu_busy(self.job_id, busy)
        self.caught_up()

    def caught_up(self) -> None:
        for gpu in self.gpus:
            gpu.decide()

    @property
    def _times_gaps(self) -> bool:
        """With metrics as well, each token would count twice."""
        return self._slo.signal == "itl" and not self.tenant.options.metrics

    @property
    def _has_events(self) -> bool:
        return bool(self._sources) and (self._slo.signal != "itl" or self._times_gaps)

    def _open_requests(self) -> Mapping[Any, float]:
        return self._controllers[0].open_requests(self.job_id)

    def _why_waiting(self) -> str:
        service, metrics = self.service(), self.tenant.options.metrics
        if self._open_requests():
            return "no request has finished yet"
        if service and service.state == "starting":
            return "the server is starting"
        heard = self._sources or self.reporters or (metrics and not self._fault)
        return "ready, with no traffic yet" if heard else "no source of latency"

    def _advice(self) -> str | None:
        if self._has_events or (self.reporters and not self.tenant.options.metrics):
            return None
        return (self._fault or self._warning) if self.tenant.options.metrics else _NO_SOURCE

    def _send_gaps(self) -> None:
        counts = Counter(bisect.bisect(_GAP_EDGES_MS, gap_ms) for gap_ms in self._gaps_ms)
        filled = sorted({*counts, *(index - 1 for index in counts if index)})  # and lower edges
        buckets = tuple((_GAP_EDGES_MS[index], counts[index]) for index in filled)
        self._gaps_sent_s = time.monotonic()
        window = Window(len(self._gaps_ms), sum(self._gaps_ms), buckets)
        for controller in self._controllers:
            controller.scraped(self.job_id, window, self._gaps_sent_s)
        self._gaps_ms.clear()

    async def _scrape(self, endpoint: Endpoint) -> None:
        with Scraper(self._slo, endpoint, self.tenant.uid) as scraper:
            while True:
                result = await scraper.scrape(self.tenant.pids)
                if window := result.window:
                    self._note(None, result.warning)
                    for controller in self._controllers:
                        controller.scraped(self.job_id, window, time.monotonic())
                    self.caught_up()
                    if window.count or window.queue_depth:
                        self._busy_s = time.monotonic()
                else:
                    self._note(result.fault, self._warning)
                interval_s = _QUICK_SCRAPE_S if result.hurry else self._interval_s()
                interval_s = max(interval_s, result.page_bytes / _SCRAPE_BYTES_PER_S)
                # On a grid, all jobs' scrapes share one wake-up and warm caches: far cheaper.
                await asyncio.sleep(interval_s - time.monotonic() % interval_s)

    def _interval_s(self) -> float:
        """Short only while the scrapes steer something."""
        scrape_s = self._settings.scrape_s
        busy = time.monotonic() < self._busy_s + _IDLE_AFTER_S
        shared = any(gpu.trainers for gpu in self.gpus)
        if busy and shared and not (self._has_events or self._fault):
            return scrape_s
        return max(scrape_s, min(_IDLE_SCRAPE_S, self._settings.stale_s / 3))

    def _note(self, fault: str | None, warning: str | None) -> None:
        news = fault or warning
        if (
            news
            and news != (self._fault or self._warning)
            and time.monotonic() > self._logged_s + 60
        ):
            self._logged_s = time.monotonic()
            log.info("job %d: %s", self.job_id, news)
        self._fault, self._warning = fault, warning


def _when(text: bytes) -> float:
    """A job's own time for an event, unless it is off, as in a time namespace."""
    now_s, at_s = time.monotonic(), float(text)
    return at_s if now_s - _OLDEST_EVENT_S <= at_s <= now_s else now_s
