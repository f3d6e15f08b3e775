"""A token bucket."""

import math


class RateLimit:
    """It starts full. Times are on any one clock that cannot jump."""

    def __init__(self, per_s: float, at_once: float) -> None:
        self._per_s, self._at_once = per_s, at_once
        self._at_s = -math.inf
        self.left = at_once  # below zero, it is in debt

    def refill(self, now_s: float) -> None:
        self.left = min(self._at_once, self.left + (now_s - self._at_s) * self._per_s)
        self._at_s = now_s

    def take(self, now_s: float) -> bool:
        self.refill(now_s)
        allowed = self.left >= 1
        self.left -= allowed
        return allowed
