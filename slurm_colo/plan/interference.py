"""How fast a job runs, against alone, given its GPU's summed load and its own part of that."""

from collections.abc import Callable, Sequence

import numpy as np

from slurm_colo.placement.arrays import Floats

Speed = Callable[[Floats, Floats], Floats]

# From the 1,388 training pairs that Lucid measured (Hu et al., ASPLOS 2023). Pairs are binned by
# the sum of their solo utilizations, at 60, 80, 100, 120, 150 and 180%. These are each bin's
# median sum, and below them the median and the lower quartile of its jobs' speeds.
_LUCID_LOADS = [0.46, 0.70, 0.90, 1.09, 1.33, 1.61, 1.93]


def proportional(total: Floats, own: Floats) -> Floats:
    """Jobs slow only when together they ask for more than the GPU has."""
    return 1 / np.maximum(total, 1)


def _measured(speeds: Sequence[float]) -> Speed:
    loads, curve = np.array([0, *_LUCID_LOADS]), np.array([1, *speeds])

    def speed(total: Floats, own: Floats) -> Floats:
        # Past the busiest pairs the GPU is saturated, and more load only divides it further.
        shared = np.interp(total, loads, curve) / np.maximum(total / loads[-1], 1)
        return np.where(total > own, shared, 1)

    return speed


lucid_median = _measured([1.000, 0.993, 0.970, 0.942, 0.864, 0.728, 0.604])
lucid_lower_quartile = _measured([0.962, 0.933, 0.921, 0.883, 0.783, 0.649, 0.562])
