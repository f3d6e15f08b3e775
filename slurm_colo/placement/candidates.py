"""What a policy is shown, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.load_table import LoadTable
from slurm_colo.placement.profile import POINTS, Load

_LEAST_OVERLAP = 4  # points; any two are perfectly correlated
_LEAST_VARIANCE = 1e-8
_MIDDLES = np.arange(POINTS) + 0.5


class Verdict(NamedTuple):
    """The job takes the admitted GPU of least cost. If there is none, the cheapest says why."""

    admitted: Mask
    cost: Floats
    explain: Callable[[int], str]
    last_resort: Mask | bool = False  # an empty GPU is better


class Candidates:
    """GPUs in use that have the memory for a job. Results hold one value for each, in order."""

    def __init__(self, tenants: LoadTable, gpus: Ints, spare: Floats) -> None:
        """`spare`: for every GPU of the fleet, the share of its memory that would be left."""
        self.tenants, self.gpus, self._spare = tenants, gpus, spare
        # Rows are summed up for all GPUs, which takes fewer steps. Free rows go to one more.
        self._size = spare.size + 1
        self._of_row = tenants.gpu % self._size

    @classmethod
    def of(cls, tenants: LoadTable, wanted: Mask, spare: Floats) -> Self:
        return cls(tenants, wanted.nonzero()[0], spare)

    @property
    def spare(self) -> Floats:
        return np.maximum(self._spare[self.gpus], 0)

    def only(self, wanted: Mask) -> Self:
        return type(self)(self.tenants, self.gpus[wanted], self._spare)

    def total(self, column: Floats | Mask) -> Floats:
        return np.bincount(self._of_row, column, self._size)[self.gpus].astype(float, copy=False)

    def product(self, column: Floats) -> Floats:
        return self._fold(np.multiply, column, 1.0)

    def least(self, column: Floats) -> Floats:
        return self._fold(np.minimum, column, np.inf)

    def most(self, column: Floats) -> Floats:
        return self._fold(np.maximum, column, -np.inf)

    def daily_covariance(self, load: Load) -> Floats:
        """Between the job and the tenants' sum, from their swings with the time of day."""
        if load.daily is None:
            return np.zeros(self.gpus.size)
        return self.total(self.tenants.daily @ load.daily)

    def correlation(self, load: Load) -> Floats:
        """Pearson's, between the job and the tenants' sum from now on, cut to the shorter.

        NaN where either is flat or they hardly overlap.
        """
        if load.shape is None:
            return np.full(self.gpus.size, np.nan)
        points = (~np.isnan(load.shape)).nonzero()[0]
        ours = load.shape[points] - load.mean
        theirs, known = self._swing_at(_MIDDLES[points] * load.step_s)
        ones = np.ones(points.size)
        count = np.maximum(known @ ones, 1)
        our_mean, their_mean = known @ ours / count, theirs @ ones / count
        our_variance = known @ ours**2 / count - our_mean**2
        their_variance = theirs**2 @ ones / count - their_mean**2
        defined = (count >= _LEAST_OVERLAP) & (
            np.minimum(our_variance, their_variance) > _LEAST_VARIANCE
        )
        scale = np.sqrt(np.where(defined, our_variance * their_variance, np.nan))
        pearson: Floats = (theirs @ ours / count - our_mean * their_mean) / scale
        return pearson.clip(-1, 1)

    def _fold(self, operation: np.ufunc, column: Floats, start: float) -> Floats:
        result = np.empty(self._size)
        result.fill(start)
        operation.at(result, self._of_row, column)
        return result[self.gpus]

    def _swing_at(self, times_s: Floats) -> tuple[Floats, Floats]:
        """The tenants' summed swing at these times from now, and 1 where any of it is known."""
        tenants, place = self.tenants, np.full(self._size, -1)
        place[self.gpus] = np.arange(self.gpus.size)
        at = place[self._of_row]  # where each row's GPU stands in `gpus`
        rows = (at >= 0).nonzero()[0][:, None]
        steps = (tenants.elapsed_s[rows] + times_s) / tenants.step_s[rows]
        swing = tenants.swing[rows, np.minimum(steps, POINTS).astype(np.intp)]
        known = ~np.isnan(swing)
        cells = (at[rows] * times_s.size + np.arange(times_s.size))[known]
        size = self.gpus.size, times_s.size
        covered = np.zeros(size)
        covered.ravel()[cells] = 1
        summed = np.bincount(cells, swing[known], covered.size).astype(float, copy=False)
        return summed.reshape(size), covered
