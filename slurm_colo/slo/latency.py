"""Latencies in bounded memory, whether they come one by one or from a server's histogram."""

import math
from collections import deque
from collections.abc import Iterator

from slurm_colo.model import Slo
from slurm_colo.slo.types import Window

FINE_BUCKET = 1.25  # upper edge ÷ lower edge: within one, an estimate is taken at its word

_BINS_PER_E = 200  # half a percent wide
_FARTHEST_BIN = 3000
_POINTS_PER_BUCKET = 8
_SLOT_S = 5.0
_FEWEST_SLOTS = 3
_MOST_SLOTS = 24


class Tally:
    """A histogram whose bins have an edge at the target, so that it never blurs met and missed."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self._bins: dict[int, float] = {}
        self.enough = 20 if slo.percentile is None else 300 / (100 - slo.percentile)  # to judge by
        self.count = 0.0
        self.sum_ms = 0.0
        self.late = 0.0
        self.unsure = 0.0  # taken to be on time, though they may not be

    def add(self, latency_ms: float, count: float) -> None:
        index = math.ceil(_BINS_PER_E * math.log(max(latency_ms / self._slo.target_ms, 1e-6)))
        index = min(index, _FARTHEST_BIN)
        self._bins[index] = self._bins.get(index, 0.0) + count
        self.count += count
        self.sum_ms += latency_ms * count
        if index > 0:
            self.late += count

    def merge(self, other: "Tally") -> None:
        for index, count in other._bins.items():
            self._bins[index] = self._bins.get(index, 0.0) + count
        self.count += other.count
        self.sum_ms += other.sum_ms
        self.late += other.late
        self.unsure += other.unsure

    def met(self) -> bool | None:
        """None if that is not known. A wrong "met" is the worse mistake, so it needs proof."""
        if (statistic_ms := self.statistic_ms()) is None:
            return None
        if statistic_ms > self._slo.target_ms:
            return False
        if self._slo.percentile is None:
            return None if self.unsure else True
        allowed = self.count * (1 - self._slo.percentile / 100)
        return True if not self.unsure or self.late + self.unsure <= allowed + 1e-9 else None

    def statistic_ms(self) -> float | None:
        if not self.count:
            return None
        if self._slo.percentile is None:
            return self.sum_ms / self.count
        left = self.count * self._slo.percentile / 100
        for index in sorted(self._bins):
            left -= self._bins[index]
            if left <= 1e-9:
                break
        return self._slo.target_ms * math.exp(index / _BINS_PER_E)


class Recent:
    """The last quarter of a minute, or up to two minutes if the percentile needs more requests."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self._slots: deque[tuple[float, Tally]] = deque(maxlen=_MOST_SLOTS)

    def slot(self, now_s: float) -> Tally:
        """Where to add what has just happened."""
        if not self._slots or now_s >= self._slots[-1][0] + _SLOT_S:
            self._slots.append((now_s, Tally(self._slo)))
        return self._slots[-1][1]

    def tally(self, now_s: float) -> Tally:
        total = Tally(self._slo)
        for began_s, tally in reversed(self._slots):
            slots = _FEWEST_SLOTS if total.count >= total.enough else _MOST_SLOTS
            if now_s - began_s > slots * _SLOT_S:
                break
            total.merge(tally)
        return total


def unsure(window: Window, slo: Slo) -> float:
    """How many of a scrape's requests may be late, beyond those that `latencies` takes to be."""
    guessed, target_ms = list(latencies(window)), slo.target_ms
    if window.flatters or not guessed:
        return sum(count for _, count in guessed)
    if slo.percentile is None:
        return 0.0
    spare_ms, low, late, across = window.sum_ms, 0.0, 0.0, None
    for edge, count in window.buckets or ((math.inf, window.count),):
        if 0 < count < math.inf:
            spare_ms -= low * count
            late += count * (low >= target_ms)
            if low < target_ms < edge * (1 - 1e-9) and edge > low * FINE_BUCKET:
                across = low, count
        low = edge
    if not across or not spare_ms > 0:
        return 0.0
    # Of those in the target's bucket, only so many can lie above it as the sum has room for.
    late += min(across[1], spare_ms // (target_ms - across[0]))
    return max(0.0, late - sum(count for ms, count in guessed if ms > target_ms))


def latencies(window: Window) -> Iterator[tuple[float, float]]:
    """Guess the (latency, count) pairs behind a scrape.

    The sum says where in their buckets the requests fell. That makes a lone request exact and
    keeps a coarse bucket useful. Without buckets, every request gets the mean.
    """
    if not (0 < window.count < math.inf and 0 <= window.sum_ms / window.count < 1e30):
        return
    mean_ms = window.sum_ms / window.count
    filled, low = [], 0.0
    for edge, count in window.buckets or ():
        if 0 < count < math.inf:
            high = edge if edge < math.inf else low + window.sum_ms / count
            filled.append((low, high - low, count))
        low = edge
    room_ms = sum(width * count for _, width, count in filled)
    if not 0 < room_ms < math.inf:
        yield mean_ms, window.count
        return
    above_ms = sum((mean_ms - low) * count for low, _, count in filled)
    centre = min(max(above_ms / room_ms, 0.0), 1.0)
    spread = 2 * min(centre, 1 - centre)
    for low, width, count in filled:
        points = min(math.ceil(count), _POINTS_PER_BUCKET)
        for point in range(points):
            yield low + width * (centre + spread * ((point + 0.5) / points - 0.5)), count / points
