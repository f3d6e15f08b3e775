"""A timer that is cheap to ask for again and again."""

import asyncio
import math
from collections.abc import Callable


class Alarm:
    """Calls `ring` by the earliest time asked for. Ringing early is cheaper than moving a timer."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, when_s: float) -> None:
        if when_s < (self._timer.when() if self._timer else math.inf):
            self.cancel()
            self._timer = asyncio.get_running_loop().call_at(when_s, self._due)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _due(self) -> None:
        self._timer = None
        self._ring()
