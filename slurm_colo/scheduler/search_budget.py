"""Which waiting jobs a cycle tries to fit beside others, so that a long queue costs it little."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from slurm_colo.model import Role
from slurm_colo.scheduler.actions import Wait
from slurm_colo.scheduler.waiter import Waiter

Meter = Callable[[], float]  # the seconds spent so far

# How much a cycle spends on jobs that turn out not to fit: on the first in line, on later ones
# that it has not tried lately, and on those that it has never tried.
_IN_ORDER_S, _STALE_S, _NEW_S = 0.05, 0.1, 1.0
_LATELY_S = 30


class Search:
    """One cycle's. `asked`: array ids that are tried however long the queue is."""

    def __init__(self, meter: Meter, uptime_s: float, asked: Collection[int]) -> None:
        self._meter, self._now_s, self._asked = meter, uptime_s, asked
        self._spent_s = self._began_s = 0.0
        self._refused: dict[str, list[tuple[int, float]]] = defaultdict(list)  # by terms
        self.unfinished = False  # some job has never been tried

    @property
    def is_over(self) -> bool:
        """For all jobs that have been tried before."""
        return self._spent_s >= _STALE_S and not self._asked

    def allows(self, waiter: Waiter) -> bool:
        if self._spent_s < _IN_ORDER_S or waiter.job.array_id in self._asked:
            return True
        if waiter.tried_s == -math.inf and not self._is_larger_than_refused(waiter):
            self.unfinished |= self._spent_s >= _NEW_S
            return self._spent_s < _NEW_S
        return self._spent_s < _STALE_S and self._now_s > waiter.tried_s + _LATELY_S

    def begin(self) -> None:
        self._began_s = self._meter()

    def refuse(self, waiter: Waiter, refusal: Wait) -> None:
        self._spent_s += self._meter() - self._began_s
        self.note(waiter, refusal)
        if (size := _declared(waiter)) and not self._is_larger_than_refused(waiter):
            self._refused[waiter.terms].append(size)

    def note(self, waiter: Waiter, refusal: Wait) -> None:
        waiter.tried_s, waiter.refusal = self._now_s, refusal
        waiter.refused_as = waiter.request.gpus, waiter.job.time_limit_min

    def _is_larger_than_refused(self, waiter: Waiter) -> bool:
        """Such a job hardly fits either, so it can wait for its try as if it had had one."""
        size, refused = _declared(waiter), self._refused.get(waiter.terms, ())
        return size is not None and any(m <= size[0] and u <= size[1] for m, u in refused)


def _declared(waiter: Waiter) -> tuple[int, float] | None:
    """Its memory and load, if it is plain training that has declared both."""
    options = waiter.request.options
    plain = options.role is Role.TRAIN and options.mps and not (options.slowdown or waiter.setbacks)
    if plain and options.mem_mib and options.util_pct is not None:
        return options.mem_mib, options.util_pct
    return None
