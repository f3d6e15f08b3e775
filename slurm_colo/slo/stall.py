"""Requests that a server holds without finishing any. No latency tells of those."""

from bisect import bisect_left

from slurm_colo.model import Slo

_PATIENCE_S = 15.0  # or twice the target. Some servers refresh their metrics only every 10 s
_MOST_LEVELS = 4096


class Stall:
    def __init__(self, slo: Slo) -> None:
        self._patience_s = max(_PATIENCE_S, slo.target_ms / 500)
        self._levels: list[tuple[float, float]] = []  # since when it has held at least how many

    def look(self, unfinished: float, progressed: bool, now_s: float) -> float:
        """Returns how many stalled requests have gone without a trace, as when clients give up."""
        levels = self._levels
        if progressed:
            levels.clear()
        gone, since_s = max(self.stalled(now_s)[1] - unfinished, 0), now_s
        while levels and levels[-1][1] >= unfinished:
            since_s, _ = levels.pop()
        if unfinished and len(levels) < _MOST_LEVELS:
            levels.append((since_s, unfinished))
        return gone

    def stalled(self, now_s: float) -> tuple[float, float]:
        """For how many milliseconds at least, and how many requests."""
        if old := bisect_left(self._levels, (now_s - self._patience_s, 0)):
            since_s, count = self._levels[old - 1]
            return 1000 * (now_s - since_s), count
        return 0, 0
