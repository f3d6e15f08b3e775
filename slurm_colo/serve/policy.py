"""How many replicas a service needs, and which to replace. No I/O and no clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_DRAIN_S = 45.0  # between a successor's readiness and the time limit, for long requests
_UNKNOWN_START_S = 600.0
_CAUTION = 1.5
_MISSED_S, _CALM_S, _IDLE_S = 30.0, 300.0, 600.0
_FIRST_RETRY_S, _LAST_RETRY_S = 5.0, 600.0


class Seen(NamedTuple):
    """A replica that is neither draining nor ending."""

    job_id: str
    ready: bool = False
    left_s: float = math.inf  # until its time limit, once it runs
    limit_s: float = math.inf
    open: int = 0
    missing: bool = False  # its SLO, though the watcher holds back any training as far as it may


class Plan(NamedTuple):
    submit: int
    drain: list[str]


class Policy:
    def __init__(self, least: int, most: int, now_s: float) -> None:
        self.wanted = max(least, 1)
        self._least, self._most = least, most
        self._starts_s: deque[float] = deque(maxlen=3)  # from submission to readiness
        self._failures, self.retry_s = 0, now_s
        # When the SLO was last met, and when `wanted` last changed.
        self._met_s = self._changed_s = now_s
        self._open: deque[tuple[float, int]] = deque()
        self._too_many = 2.0  # requests in a replica's hands, when it last missed its SLO

    def adopt(self, replicas: Sequence[Seen]) -> None:
        lasting = sum(not self._expires(each) for each in replicas)
        self.wanted = min(max(self.wanted, lasting), self._most)

    def started(self, took_s: float) -> None:
        self._starts_s.append(took_s)

    def ended(self, now_s: float, *, failed: bool) -> None:
        """A first failure is made good at once, and each further one twice as late."""
        self._failures = (self._failures + 1) * failed
        if self._failures > 1:
            delay_s = _FIRST_RETRY_S * 2 ** min(self._failures - 2, 10)
            self.retry_s = now_s + min(delay_s, _LAST_RETRY_S)

    def plan(self, replicas: Sequence[Seen], waiting: int, idle_s: float, now_s: float) -> Plan:
        self._follow_load(replicas, waiting, idle_s, now_s)
        lasting = [each for each in replicas if not self._expires(each)]
        # Those that are ready are kept before those that are not, and those that last the longest.
        best = sorted(lasting, key=lambda each: (not each.ready, -each.left_s))
        kept, surplus = best[: self.wanted], best[self.wanted :]
        lacking = self.wanted - sum(each.ready for each in kept)
        expiring = sorted(set(replicas) - set(lasting), key=lambda each: -each.left_s)
        submit = self.wanted - len(kept) if now_s >= self.retry_s else 0
        return Plan(submit, [each.job_id for each in surplus + expiring[lacking:]])

    def _expires(self, replica: Seen) -> bool:
        lead_s = _CAUTION * max(self._starts_s, default=_UNKNOWN_START_S) + _DRAIN_S
        # Of its life, so that replicas do not chase each other.
        most = 0.8 if self._starts_s else 0.5
        return replica.ready and replica.left_s < min(lead_s, most * replica.limit_s)

    def _follow_load(
        self, replicas: Sequence[Seen], waiting: int, idle_s: float, now_s: float
    ) -> None:
        ready = [each for each in replicas if each.ready]
        self._open.append((now_s, sum(each.open for each in ready)))
        while self._open[0][0] < now_s - _CALM_S:
            self._open.popleft()
        busiest = max(count for _, count in self._open)
        # Another replica helps only if requests wait for each other.
        if not any(each.missing for each in ready) or len(ready) < self.wanted:
            self._met_s = now_s
        elif busiest > len(ready):
            self._changed_s = now_s
        wanted = self.wanted
        if waiting and not wanted:
            wanted = 1
        elif now_s >= self._met_s + _MISSED_S and busiest > len(ready):
            wanted, self._too_many = wanted + 1, busiest / len(ready)
        elif wanted > 1 and now_s >= self._changed_s + _CALM_S:
            wanted -= busiest / (wanted - 1) <= self._too_many / 2
        elif wanted == 1 and idle_s >= _IDLE_S and not (waiting or busiest):
            wanted = 0
        if (wanted := min(max(wanted, self._least), self._most)) != self.wanted:
            self.wanted, self._changed_s, self._met_s = wanted, now_s, now_s
