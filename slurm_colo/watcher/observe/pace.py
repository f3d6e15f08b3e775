"""A job's own load, and the time that it loses to its neighbours, from the kernels it launches."""

from typing import NamedTuple

_NOISE = 1.05
_LEAST_RUNNING = 0.25  # of a sample: a job that was held for longer shows too little


class Work(NamedTuple):
    """Kernels that a job has launched, as a mean over its GPUs."""

    alone_s: float  # how long they would have run alone
    taken_s: float


class Measured(NamedTuple):
    util_pct: float | None  # what it would have put on the GPU alone
    lost_s: float


class Pace:
    def __init__(self) -> None:
        self._knows_kernels = False  # their times alone, which a crowded GPU hides
        self._free_load: float | None = None  # when its kernels last ran at full speed

    def measure(
        self, work: Work, passed_s: float, held_s: float, *, crowded: bool
    ) -> Measured | None:
        """`crowded`: it has neighbours, and the GPU is saturated. None if we cannot tell."""
        self._knows_kernels |= work.alone_s > 0 and not crowded
        if crowded and not self._knows_kernels:
            return None
        running_s = passed_s - held_s
        if running_s <= _LEAST_RUNNING * passed_s:
            return Measured(None, 0.0)
        load = min(work.alone_s / running_s, 1.0)
        # Slower kernels cost a job no more than they grew, and nothing if it has time to spare.
        stretch = max(min(work.taken_s / running_s, 1.0) - load, 0.0)
        if work.taken_s <= _NOISE * work.alone_s:
            self._free_load, lost = load, 0.0
        elif self._free_load and load <= _NOISE * self._free_load:
            lost = min(stretch, max(1 - load / self._free_load, 0.0))
        else:  # its load has risen since, if it was ever seen
            lost = stretch if crowded else 0.0
        return Measured(100 * load / (1 - lost) if load else 0.0, lost * running_s)
