"""Decides when a filler may run in one stage's bubbles. Pure: no I/O and no clock.

A bubble's place counts what the stage did before it: its launches, or its waits. Each step has
the same bubbles at the same places, so their lengths repeat, and the filler is held just before
the end. It runs again in a bubble that outlasts its forecast, though it then overlaps the stage's
next work. Such collisions are paid for from the slowdown that the pipeline accepts.
"""

from typing import NamedTuple

_LONGEST_PERIOD = 64  # bubbles in a step
_ROUNDS = 4  # of the period that are weighed
_RELEARN = 16  # bubbles between two searches for the period
_LEAD_S, _LEAD_SHARE = 0.002, 0.03  # by which a filler is held early
_SHORTEST_S = 0.002  # of a filler's turn
COLLISION_S = 0.002  # what a filler has queued behind the preload's gate
_MOST_CREDIT_S = 10 * COLLISION_S
_STALL_S = 1.0  # a bubble that lasts this much longer than usual is a pause in the training


class Turns(NamedTuple):
    """From a bubble's start: the filler is held between these two times, and when it ends."""

    closes_s: float
    reopens_s: float


class Bubbles:
    def __init__(self, may_lose: float) -> None:
        """`may_lose` is the share of the stage's time that collisions may cost."""
        self._may_lose = may_lose
        self._lengths_s: dict[int, float] = {}  # by place, oldest first
        self._period, self._count = 1, 0
        self._credit_s = _MOST_CREDIT_S
        self._began_s: float | None = None
        self._place, self._turns = 0, Turns(0, _STALL_S)

    def begin(self, now_s: float, place: int | None = None) -> Turns:
        """Without a place, every wait must be told of, however short."""
        self._place = self._place + 1 if place is None else place
        earned_s = 0 if self._began_s is None else self._may_lose * (now_s - self._began_s)
        self._credit_s, self._began_s = min(self._credit_s + earned_s, _MOST_CREDIT_S), now_s
        self._count += 1
        if self._count % _RELEARN == 0 and len(self._lengths_s) > 1:
            self._period = self._best_period()
        if self._credit_s <= 0:
            self._turns = Turns(0, _STALL_S)
            return self._turns
        usual_s = self._usual_s()
        lead_s = _LEAD_S + _LEAD_SHARE * usual_s
        # The less credit is left, the longer a bubble must prove to be.
        doubt_s = min(COLLISION_S * _MOST_CREDIT_S / self._credit_s, _STALL_S)
        closes_s = usual_s - lead_s if usual_s - lead_s >= _SHORTEST_S else 0
        self._turns = Turns(closes_s, usual_s + lead_s + doubt_s)
        return self._turns

    def end(self, length_s: float) -> None:
        if not self._turns.closes_s <= length_s <= self._turns.reopens_s:
            self._credit_s = max(self._credit_s - min(COLLISION_S, length_s), -_MOST_CREDIT_S)
        self._lengths_s[self._place] = length_s
        if len(self._lengths_s) > _ROUNDS * _LONGEST_PERIOD:
            del self._lengths_s[next(iter(self._lengths_s))]

    def _usual_s(self) -> float:
        places = (self._place - rounds * self._period for rounds in range(1, _ROUNDS + 1))
        alike = sorted(self._lengths_s[place] for place in places if place in self._lengths_s)
        # The second shortest: one that was cut short by chance should not close the next ones.
        return alike[1] if len(alike) > 1 else 0

    def _best_period(self) -> int:
        lengths_s = self._lengths_s
        places = sorted(lengths_s)
        longest = min(len(places) // 2, _LONGEST_PERIOD)
        recent = places[-longest:]
        # A short bubble may come and go, but the longest is there in every step.
        at = places.index(max(recent, key=lengths_s.__getitem__))
        errors = {
            period: sum(abs(lengths_s[each] - lengths_s.get(each - period, 0)) for each in recent)
            for earlier in places[at - longest : at]
            for period in [places[at] - earlier]
        }
        # Any multiple of the period fits as well, and the shortest learns soonest.
        good = 1.5 * min(errors.values())
        return min(period for period, error in errors.items() if error <= good)
