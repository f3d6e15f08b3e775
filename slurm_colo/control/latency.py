"""Latencies in bounded memory, whether they come one by one or from a server's histogram."""

import math
from collections import deque
from collections.abc import Iterator

from slurm_colo.control.types import Window
from slurm_colo.model import Slo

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
        self.count = 0.0
        self.sum_ms = 0.0
        self.late = 0.0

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
        self._enough = 20 if slo.percentile is None else 300 / (100 - slo.percentile)
        self._slots: deque[tuple[float, Tally]] = deque(maxlen=_MOST_SLOTS)

    def add(self, latency_ms: float, count: float, now_s: float) -> None:
        if not self._slots or now_s >= self._slots[-1][0] + _SLOT_S:
            self._slots.append((now_s, Tally(self._slo)))
        self._slots[-1][1].add(latency_ms, count)

    def statistic_ms(self, now_s: float) -> float | None:
        total = Tally(self._slo)
        for began_s, tally in reversed(self._slots):
            slots = _FEWEST_SLOTS if total.count >= self._enough else _MOST_SLOTS
            if now_s - began_s > slots * _SLOT_S:
                break
            total.merge(tally)
        return total.statistic_ms()


def latencies(window: Window) -> Iterator[tuple[float, float]]:
    """Guess the (latency, count) pairs behind a scrape.

    The sum says where in their buckets the requests fell. That makes a lone request exact and
    keeps a coarse bucket useful. Without buckets, every request gets the mean.
    """
    if not (0 < window.count < math.inf and 0 <= window.sum_ms < math.inf):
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
