"""How much of other servers' load a service can bear, learned from its latency so far.

A request is delayed by the others' load, and the queue behind it grows as the GPU fills up. So
latency is taken to be `alone × (1 + sensitivity × pressure)`, with `pressure` as below.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slurm_colo.model import Latency, Slo
from slurm_colo.placement.arrays import Floats

_AIM = 0.95  # of the target, since a percentile varies from hour to hour
_PRIOR_WEIGHT = 0.01  # the first guess at sensitivity counts as one sight at a pressure of 0.1
_LEAST_IDLE = 0.02
_WARY = (
    0.9  # of the latencies seen at one pressure, the quantile that counts: a miss costs a restart
)
_STEP = 0.02  # pressures this near count as one
_BELOW = 0.8  # of a pressure under which the SLO was missed


class Headroom(NamedTuple):
    """The most pressure at which the SLO holds. NaN: unknown. Negative: not even at none."""

    pressure: float = math.nan
    beside_training: float = math.inf


def _pressure(own: float, others: float) -> float:
    """The other servers' load, over the time that all servers leave idle."""
    return others / max(1 - own - others, _LEAST_IDLE)


def most_load(own: Floats | float, pressure: Floats | float) -> Floats:
    """The load of all servers together that puts this pressure on one of them."""
    known = np.isfinite(pressure)
    pressure = np.where(known, pressure, 0)
    return np.where(known, (own + pressure) / (1 + pressure), np.inf)


def learn(slo: Slo, latencies: Iterable[Latency]) -> Headroom:
    seen: dict[tuple[bool, float], list[float]] = defaultdict(list)
    for each in latencies:
        if each.statistic == slo.statistic:
            level = _STEP * round(_pressure(each.load_pct / 100, each.others_pct / 100) / _STEP)
            seen[each.beside_training, level].append(max(each.latency_ms / slo.target_ms, 1e-6))
    # From here on, a latency is a multiple of the target.
    typical = {
        key: float(np.quantile(values, _WARY, method="higher")) for key, values in seen.items()
    }
    plain = {level: value for (trained, level), value in typical.items() if not trained}
    trained = {level: value for (trained, level), value in typical.items() if trained}
    if np.median(seen.get((False, 0), [0])) > 1:  # it is missed alone, so no neighbour is to blame
        return Headroom()
    # Beside training, latency rises as far as the controller lets it. That is only a bound.
    known = plain or {level: value for level, value in trained.items() if value <= 1}
    missed = [level for level, value in trained.items() if value > 1]
    beside_training = min(missed, default=math.inf) * _BELOW - 1e-3
    return Headroom(_most_pressure(slo, known) if known else math.nan, beside_training)


def _most_pressure(slo: Slo, known: dict[float, float]) -> float:
    # A tail is made of the requests that met a neighbour's, so it suffers more than the mean.
    guess = 1 - math.log10(1 - (slo.percentile or 0) / 100)
    alone = known[min(known)] / (1 + guess * min(known))
    # Least squares, for the relative error.
    weights = {level: (level / (1 + level)) ** 2 for level in known if level}
    sensitivity = (
        _PRIOR_WEIGHT * guess + sum(w * (known[at] / alone - 1) / at for at, w in weights.items())
    ) / (_PRIOR_WEIGHT + sum(weights.values()))
    most = (_AIM / alone - 1) / max(sensitivity, guess / 4)
    missed = min((level for level, value in known.items() if value > 1), default=math.inf)
    held = [level + _STEP / 2 for level in known if 0 < level < missed]  # which needs no margin
    return max([0.0, min(most, missed * _BELOW), *held])
