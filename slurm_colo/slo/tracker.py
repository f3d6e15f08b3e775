"""One job with an SLO: its requests, its record, and the law that acts for it."""

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Literal

from slurm_colo.config.control import ControlSettings
from slurm_colo.model import SloStatus
from slurm_colo.slo.futility import Futility
from slurm_colo.slo.latency import Recent, Tally, latencies, unsure
from slurm_colo.slo.law import Cycle, Law
from slurm_colo.slo.stall import Stall
from slurm_colo.slo.types import Attainment, Window

State = Literal["waiting", "met", "missed", "unknown", "stale", "unattainable"]

MOST_IN_FLIGHT = 10_000
_OVERDUE_S = 5.0  # or twice the target: it is late already, and no longer holds training back
_LOST_AFTER_S = 60.0  # or ten times the target: its end was never reported
_STREAM_LOST_AFTER_S = 3600.0  # a target between tokens says nothing of the whole
_STALE_PERIOD_S = 0.4
VERDICT_S = 30.0  # missed for so long with nothing left to try: unattainable
_PARDON_S = 60.0  # and met for so long: attainable again


class SloTracker:
    def __init__(self, law: Law, settings: ControlSettings) -> None:
        self.law = law
        self._slo = law.slo
        self._settings = settings
        self._total = Tally(law.slo)
        self._recent = Recent(law.slo)
        self._fresh = Tally(law.slo)
        self._futility = Futility(law.slo)
        self._overdue: dict[Hashable, float] = {}  # starts, the oldest first
        self._endless: set[Hashable] = set()
        self._stall = Stall(law.slo)
        self._unanswered = False  # the last that was heard of any request is that it was lost
        self._estimated = False
        self._timed_s = -math.inf  # when events last gave a latency
        self._heard_s = -math.inf
        self._scraped_s = math.inf  # while scrapes are the source
        self._stale_cycle = Cycle()
        self._state: State = "waiting"
        self._latency_ms: float | None = None
        self._reviewed_s = -math.inf
        self._hopeless_s = 0.0
        self._hopeful_s = 0.0

    @property
    def open_requests(self) -> Mapping[Hashable, float]:
        return ChainMap(self.law.in_flight, self._overdue)

    def started(self, request: Hashable, now_s: float) -> None:
        self.ended(request, now_s, ok=False)  # a reused name
        if len(self.law.in_flight) + len(self._overdue) < MOST_IN_FLIGHT:
            self.law.has_events = True
            self.law.in_flight[request] = now_s
            self.law.started(now_s)

    def first_token(self, request: Hashable, now_s: float) -> None:
        if self._slo.signal == "ttft":
            self.ended(request, now_s, ok=True)

    def may_be_endless(self, request: Hashable) -> None:
        if request in self.law.in_flight:
            self._endless.add(request)

    def ended(self, request: Hashable, now_s: float, ok: bool, failed: bool = False) -> None:
        """`failed`: it counts only if it was slow. A quick error says nothing about latency."""
        holding, endless = request in self.law.in_flight, request in self._endless
        started_s = (self.law.in_flight if holding else self._overdue).pop(request, None)
        if started_s is None:
            return
        self._endless.discard(request)
        latency_ms = max(0.0, now_s - started_s) * 1000
        if failed and (endless or latency_ms <= self._slo.target_ms):
            return
        if ok and self._slo.signal != "itl":
            self._timed_s, self._scraped_s = now_s, math.inf
            self.law.ended(started_s, now_s)
            self._observe(latency_ms, 1, now_s)
            self._unanswered = failed and latency_ms > 1000 * _OVERDUE_S

    def events_lost(self, now_s: float) -> None:
        self.law.in_flight.clear()
        self._overdue.clear()
        self._endless.clear()
        self.law.has_events = False
        self._timed_s, self._scraped_s = -math.inf, math.inf
        self._heard_s = now_s

    def scraped(self, window: Window, now_s: float) -> None:
        self._heard_s = now_s
        self._look_for_stall(window, now_s)
        if now_s - self._timed_s < self._settings.stale_s:
            return  # the events have told of the same requests, and better
        if self._timed_s > -math.inf and not window.count:
            return  # idle; only requests that no event told of hand control to the scrapes
        count, self._scraped_s = 0.0, now_s
        for latency_ms, share in latencies(window):
            self._estimated = True
            self._observe(latency_ms, share, now_s)
            count += share
        if doubt := unsure(window, self._slo):
            for tally in self._total, self._fresh, self._recent.slot(now_s):
                tally.unsure += doubt
        if self._total.count:
            self.law.scraped(count, window.queue_depth, now_s)

    def wish(self, now_s: float) -> tuple[bool, float]:
        if now_s >= self._reviewed_s + 1:
            self._review(now_s)
        if self._futility.free:
            return False, math.inf
        if not self._total.count:
            return bool(self.law.gpu_busy), math.inf
        if self._stale(now_s):
            if self.law.gpu_busy is not None:
                return self.law.gpu_busy, math.inf
            run_s = _STALE_PERIOD_S * self._settings.stale_share_pct / 100
            return self._stale_cycle.wish(run_s, _STALE_PERIOD_S - run_s, now_s)
        return self.law.wish(now_s)

    def status(self, now_s: float) -> SloStatus:
        self._review(now_s)
        notes = {
            "waiting": "no request has finished yet; training runs freely",
            "unknown": "what is measured cannot show that it is met",
            "stale": f"no latencies arrive; training runs {self._settings.stale_share_pct:g}% "
            "of the time until they do",
            "unattainable": "missed even with training held back as far as helps or is allowed",
        }
        if self._is_hung(now_s):
            notes["missed"] = notes["unknown"] = "the server has stopped finishing requests"
        if self.law.gpu_busy is not None:
            notes["stale"] = "no latencies arrive; training waits whenever the server is busy"
        if self._futility.free:
            notes["unattainable"] = "pausing training does not help, so it runs freely"
        slo = self._slo
        return SloStatus(
            str(slo), slo.target_ms, self._state, self._latency_ms, notes.get(self._state)
        )

    def take_latencies(self) -> Tally:
        fresh, self._fresh = self._fresh, Tally(self._slo)
        return fresh

    def attainment(self) -> Attainment:
        """As of the last status or decision."""
        total = self._with_unfinished(self._total, self._reviewed_s)
        if (latency_ms := total.statistic_ms()) is None:
            return Attainment(0, None, None, None, estimated=False)
        within_pct = 100 * (1 - total.late / total.count)
        met = total.met()
        # A stream that hangs has one long gap at most, and a page that hangs tells of nothing.
        hung = self._slo.signal == "itl" and self._is_hung(self._reviewed_s)
        if met and (hung or self._reviewed_s > self._scraped_s + _LOST_AFTER_S):
            met = None
        return Attainment(round(total.count), within_pct, latency_ms, met, self._estimated)

    def _look_for_stall(self, window: Window, now_s: float) -> None:
        unfinished = window.unfinished
        if self.law.has_events:  # then each request's own age tells, but not of gaps between tokens
            streams = len(self.law.in_flight.keys() - self._endless)
            unfinished = streams if self._slo.signal == "itl" else 0
        if gone := self._stall.look(unfinished, window.count > 0, now_s):
            self._total.unsure += gone
            self._unanswered = True
        elif window.count:
            self._unanswered = False

    def _is_hung(self, now_s: float) -> bool:
        return self._unanswered or self._stall.stalled(now_s)[1] > 0

    def _with_unfinished(self, finished: Tally, now_s: float) -> Tally:
        """A request that is late already counts as late, at its age so far."""
        if not self._total.count or self._slo.signal == "itl":
            return finished
        tally, due_s = Tally(self._slo), now_s - self._slo.target_ms / 1000
        tally.merge(finished)
        for starts in self._overdue, self.law.in_flight:
            for request, began_s in takewhile(lambda each: each[1] < due_s, starts.items()):
                if request not in self._endless:
                    tally.add(1000 * (now_s - began_s), 1)
        waited_ms, count = self._stall.stalled(now_s)
        if count:
            tally.add(waited_ms, count)
        return tally

    def _observe(self, latency_ms: float, count: float, now_s: float) -> None:
        self._total.add(latency_ms, count)
        self._recent.slot(now_s).add(latency_ms, count)
        self._fresh.add(latency_ms, count)
        self._futility.tally.add(latency_ms, count)
        self.law.observe(latency_ms, count, now_s)

    def _stale(self, now_s: float) -> bool:
        # Silence from a source of events only means that no request has come.
        if self.law.has_events and self._slo.signal != "itl":
            return False
        return now_s - self._heard_s > self._settings.stale_s

    def _review(self, now_s: float) -> None:
        passed_s = min(max(now_s - self._reviewed_s, 0.0), 2.0)
        self._reviewed_s = now_s
        self._give_up_on_old_requests(now_s)
        recent = self._with_unfinished(self._recent.tally(now_s), now_s)
        self._latency_ms = recent.statistic_ms()
        state = self._judge(recent, passed_s, now_s)
        why = {"latency_ms": self._latency_ms, "target_ms": self._slo.target_ms}
        self.law.log(now_s, "state", self._state, state, **why)
        self._state = state

    def _give_up_on_old_requests(self, now_s: float) -> None:
        in_flight, slo = self.law.in_flight, self._slo
        patience_s = _STREAM_LOST_AFTER_S if slo.signal == "itl" else _LOST_AFTER_S
        lost_s = now_s - max(patience_s, slo.target_ms / 100)
        overdue_s = now_s - max(_OVERDUE_S, slo.target_ms / 500)
        # Under a percentile, a late request can do no more harm. Under others it can.
        settled = slo.percentile is not None and slo.signal != "itl"
        for request, began_s in list(takewhile(lambda e: e[1] < overdue_s, in_flight.items())):
            if settled or request in self._endless or began_s < lost_s:
                self._overdue[request] = in_flight.pop(request)
        for request in [request for request, at_s in self._overdue.items() if at_s < lost_s]:
            self.ended(request, now_s, ok=self._total.count > 0, failed=True)

    def _judge(self, recent: Tally, passed_s: float, now_s: float) -> State:
        if not self._total.count:
            return "waiting"
        if self._stale(now_s):
            return "stale"
        met = recent.met()
        missed = met is False
        spent = self.law.spent or self.law.training.threads_pct is None
        if missed:
            self._hopeful_s = 0.0
            self._hopeless_s += passed_s * spent
        else:
            self._hopeful_s += passed_s
            if self._hopeless_s < VERDICT_S or self._hopeful_s >= _PARDON_S:
                self._hopeless_s = 0.0
        hopeless, was_free = self._hopeless_s >= VERDICT_S, self._futility.free
        if self.law.gives_up:
            on_time = bool(recent.count) and not missed
            self._futility.review(on_time, missed and spent, hopeless, now_s)
        pausing = {False: "on", True: "off"}
        self.law.log(now_s, "pausing", pausing[was_free], pausing[self._futility.free])
        if hopeless:
            return "unattainable"
        if missed:
            return "missed"
        return "unknown" if (recent.count and not met) or self._is_hung(now_s) else "met"
