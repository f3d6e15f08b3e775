"""Our policy: admit by the slowdown that the summed demand causes, then waste the least GPU."""

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.placement.arrays import Floats
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.load_table import typical_durations_s

# Chosen on drawn mixes (replay/mixes.py), where GPU-hours are flat over a wide range around them.
_DOUBT_MARGIN = 0.2
_SPARE_MEMORY_COST = 0.6
_IDLE_COST = 0.7
_ROUNDING = 1e-9


def joint(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    mean = gpus.total(gpus.tenants.mean) + demand.load.mean
    possible = mean <= demand.slowdown_beside_training + _ROUNDING  # no slowdown is less than it
    if np.count_nonzero(possible):
        return _weigh(gpus, demand, mean)
    return Verdict(possible, mean, lambda index: _weigh(gpus, demand, mean).explain(index))


def _weigh(gpus: Candidates, demand: Demand, mean: Floats) -> Verdict:
    tenants, load = gpus.tenants, demand.load
    theirs = gpus.total(tenants.variance)
    variance, most_idle = theirs + load.variance, gpus.product(1 - tenants.mean) * (1 - load.mean)
    # Correlation counts only where the time of day aligns the jobs. Training phases drift apart.
    if load.daily is not None:
        covariance = gpus.daily_covariance(load)
        variance, most_idle = variance + 2 * covariance, most_idle + np.maximum(covariance, 0)
    doubt = np.sqrt(gpus.total(tenants.doubt) + load.doubt)
    slowdown = expected_slowdown(mean + _DOUBT_MARGIN * doubt, variance, most_idle)
    slowdown = _slowest_rank(slowdown, gpus, demand, theirs)
    budget = np.minimum(gpus.least(tenants.slowdown), demand.slowdown_beside_training)
    admitted = slowdown <= budget + _ROUNDING

    def explain(index: int) -> str:
        relation = "within" if admitted[index] else "over"
        return (
            f"loads sum to {mean[index]:.0%}, for an expected slowdown of "
            f"{slowdown[index]:.2f}, {relation} {budget[index]:g}"
        )

    if not np.count_nonzero(admitted):
        return Verdict(admitted, slowdown, explain)
    # A job that outlasts its neighbours keeps the GPU open alone.
    durations_s = typical_durations_s(demand)
    accompanied_s = np.minimum(gpus.most(tenants.remaining_s), durations_s[:, None]).sum(axis=0)
    alone = 1 - accompanied_s / max(sum(durations_s.tolist()), 1)
    waste = alone + _SPARE_MEMORY_COST * gpus.spare + _IDLE_COST * np.maximum(1 - mean, 0)
    return Verdict(admitted, np.where(admitted, waste, slowdown), explain)


def _slowest_rank(slowdown: Floats, gpus: Candidates, demand: Demand, theirs: Floats) -> Floats:
    """What a job of several GPUs, newcomer or tenant, would suffer if all were like this one.

    At each moment it keeps the pace of its most contended GPU. Steady neighbours on all of them
    cost no more than on one, while bursts add up. `theirs` is the tenants' variance.
    """
    tenants = gpus.tenants
    ranks = gpus.most(tenants.ranks)
    worst = _expected_worst(slowdown, theirs, demand.ranks) if demand.ranks > 1 else slowdown
    if not np.count_nonzero(ranks > 1):
        return worst
    # A job's own swings are the same on all its GPUs, so only the others' count.
    own = gpus.least(np.where(tenants.ranks > 1, tenants.variance, np.inf))
    beside_tenant = np.maximum(theirs + demand.load.variance - own, 0)
    return np.maximum(worst, _expected_worst(slowdown, beside_tenant, ranks))


def _expected_worst(slowdown: Floats, variance: Floats, ranks: Floats | int) -> Floats:
    """The lesser of two upper bounds on the mean of the largest of `ranks` slowdowns."""
    return np.minimum(1 + ranks * (slowdown - 1), slowdown + np.sqrt((ranks - 1) * variance))


def expected_slowdown(mean: Floats, variance: Floats, most_idle: Floats) -> Floats:
    """E[max(1, S)] for a summed demand S, which is its mean plus the capacity it leaves idle.

    The idle part is a hyperbola: exact for a steady S, equal to a normal S's at a mean of 1, and
    above it elsewhere. Loads lie between 0 and 1, so it cannot exceed `most_idle`, the chance that
    all are idle at once if each were only ever fully on or off.
    """
    short = 1 - mean
    idle = (short + np.sqrt(short * short + 2 / np.pi * np.maximum(variance, 0))) / 2
    return np.maximum(mean + np.minimum(idle, most_idle), 1)
