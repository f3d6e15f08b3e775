"""What request events tell of a server's habits."""

import math

_NEVER_IDLE_S = 300.0


class Traffic:
    def __init__(self) -> None:
        self.ended_s = -math.inf
        self._idle_s: float | None = None
        self._overtaking = 0.0
        self._requests = 0.0
        self._span_s = 0.0
        # Whether it serves in turn and has gaps. Then time taken from a request is lost to all
        # behind it, and the gaps are about all that training can have.
        self.serial = True

    @property
    def rate_per_s(self) -> float:
        return self._requests / self._span_s if self._span_s > 0 else 0.0

    def ended(self, started_s: float, oldest_s: float | None, now_s: float) -> None:
        """`oldest_s` is the earliest start among the requests still in flight."""
        if self._idle_s is not None:
            self._requests = 0.999 * self._requests + 1
            self._span_s = 0.999 * self._span_s + now_s - self.ended_s
        self.ended_s = now_s
        if oldest_s is None or self._idle_s is None:
            self._idle_s = now_s
        overtook = oldest_s is not None and oldest_s < started_s
        self._overtaking += 0.02 * (overtook - self._overtaking)
        in_turn = self._overtaking < (0.3 if self.serial else 0.1)
        self.serial = in_turn and now_s - self._idle_s < _NEVER_IDLE_S
