"""Whether pausing training does anything for an SLO that is missed all the same."""

import math

from slurm_colo.model import Slo
from slurm_colo.slo.latency import Tally

_FEWEST = 10  # requests
_HOLD_S = 20.0  # to see what holding achieves
_FIRST_FREE_S, _LONGEST_FREE_S = 60.0, 600.0
_TRUST_S = 600.0  # for so long after the SLO was met, or after pausing proved to help, it goes on
_NO_WORSE = 1.2, 0.05  # a factor and a margin on the share of late requests


class Futility:
    """Lets training run on trial, and holds it again if many more requests are then late."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self.tally = Tally(slo)  # since training was last freed or held
        self.free = False
        self._since_s = 0.0
        self._held_late = 0.0
        self._trusted_s = -math.inf
        self._free_s = _FIRST_FREE_S

    def review(self, met: bool, spent: bool, unattainable: bool, now_s: float) -> None:
        """`spent`: the SLO is missed, and training is held back as far as it can be."""
        tally, lasted_s = self.tally, now_s - self._since_s
        late = tally.late / tally.count if tally.count >= _FEWEST else None
        if met:
            self._trusted_s, self._free_s = now_s, _FIRST_FREE_S
            self._begin(False, now_s)
        elif self.free:
            factor, margin = _NO_WORSE
            if late is not None and late > self._held_late * factor + margin:
                self._trusted_s = now_s
                self._begin(False, now_s)
            elif lasted_s >= self._free_s:  # the server's load may have fallen
                self._free_s = min(2 * self._free_s, _LONGEST_FREE_S)
                self._begin(False, now_s)
        elif not spent:
            self._begin(False, now_s)
        elif unattainable and late is not None and lasted_s >= _HOLD_S:
            self._held_late = late
            self._begin(now_s >= self._trusted_s + _TRUST_S, now_s)

    def _begin(self, free: bool, now_s: float) -> None:
        self.free, self._since_s, self.tally = free, now_s, Tally(self._slo)
