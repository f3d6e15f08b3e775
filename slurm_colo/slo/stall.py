"""Requests that a server holds without finishing any. No latency tells of those."""

import math

from slurm_colo.model import Slo

_PATIENCE_S = 15.0  # or twice the target. Some servers refresh their metrics only every 10 s


class Stall:
    def __init__(self, slo: Slo) -> None:
        self._patience_s = max(_PATIENCE_S, slo.target_ms / 500)
        self._since_s = math.inf
        self._held = 0.0  # the fewest at any time since then

    def look(self, unfinished: float, progressed: bool, now_s: float) -> float:
        """Returns how many stalled requests have gone without a trace, as when clients give up."""
        gone = 0.0 if progressed else max(self.stalled(now_s)[1] - unfinished, 0)
        if progressed or not unfinished or self._since_s == math.inf:
            self._since_s, self._held = now_s if unfinished else math.inf, unfinished
        self._held = min(self._held, unfinished)
        return gone

    def stalled(self, now_s: float) -> tuple[float, float]:
        """For how many milliseconds, and how many requests."""
        waited_s = now_s - self._since_s
        return (1000 * waited_s, self._held) if waited_s > self._patience_s else (0, 0)
