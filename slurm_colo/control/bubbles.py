"""Learns how long a pipeline's next bubble will last. Pure: no I/O and no clock.

Each step of a pipeline has the same bubbles in the same order, so their lengths repeat.
"""

from collections import deque

_LONGEST_PERIOD = 64  # bubbles in a step
_ROUNDS = 4  # of the period that are weighed
_RELEARN = 16  # bubbles between two searches for the period, once there are enough
_LEAD_S, _LEAD_SHARE = 0.001, 0.03  # by which a filler is held early
_SHORTEST_S = 0.002  # of a filler's turn


class Bubbles:
    def __init__(self) -> None:
        self._lengths_s: deque[float] = deque(maxlen=_ROUNDS * _LONGEST_PERIOD)
        self._period, self._count = 1, 0

    def add(self, length_s: float) -> None:
        self._lengths_s.append(length_s)
        self._count += 1
        if self._count % _RELEARN == 0:
            self._period = self._best_period()

    def usable_s(self) -> float:
        """For how long a filler may run in the bubble that now begins. 0: not at all."""
        alike = sorted(list(self._lengths_s)[-self._period :: -self._period][:_ROUNDS])
        # The second shortest: one that was cut short by chance should not close the next ones.
        usable_s = (1 - _LEAD_SHARE) * alike[1] - _LEAD_S if len(alike) > 1 else 0
        return usable_s if usable_s >= _SHORTEST_S else 0

    def _best_period(self) -> int:
        lengths_s = list(self._lengths_s)
        longest = min(len(lengths_s) // 2, _LONGEST_PERIOD)
        recent = range(len(lengths_s) - longest, len(lengths_s))

        def error(period: int) -> float:
            return sum(abs(lengths_s[at] - lengths_s[at - period]) for at in recent)

        errors = [error(period) for period in range(1, longest + 1)]
        # Any multiple of the period fits as well, and the shortest learns soonest.
        return 1 + next(at for at, each in enumerate(errors) if each <= 1.5 * min(errors))
