"""Sharing with inference, which follows the same rules under every policy."""

import math

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.headroom import most_load

# Counting a server as fully busy until it has been observed would keep all training from it. The
# controller protects the SLO whatever we guess, so a wrong guess costs only the trainer's time.
_UNKNOWN_SERVER_LOAD = 0.5
# Beside other servers nothing makes up for a wrong guess, so this one serves only to spare a wait.
_NEW_SERVER_LOAD = 0.25
_UNPROVEN_LOAD_PCT = 40.0  # of servers together, while any one's headroom is unknown
_ROUNDING = 1e-9


def involved(gpus: Candidates, demand: Demand) -> Mask:
    """Where inference would share, so that these rules decide and not the policy."""
    return (gpus.total(gpus.tenants.inference) > 0) | demand.inference


def judge(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    tenants, load = gpus.tenants, demand.load
    serving, training = tenants.inference, ~tenants.inference
    serves, trains = demand.inference, not demand.inference

    # Nothing can be paused between servers, so their load must leave room for bursts.
    second_server = (gpus.total(serving) > 0) & serves
    served = gpus.total(tenants.mean * serving) + load.mean * serves
    swing = gpus.total((tenants.variance + tenants.doubt) * serving) + load.variance + load.doubt
    new = gpus.total(tenants.guessed * serving) + (
        serves and not (demand.load_known or demand.set_back)
    )
    hoped = new * (1 - _NEW_SERVER_LOAD) * second_server
    served = served - hoped
    burst = served + np.sqrt(np.maximum(swing + 2 * gpus.daily_covariance(load), 0))
    unproven = (gpus.total(serving & np.isnan(tenants.headroom[:, 0])) > 0) | (
        serves and math.isnan(demand.headroom.pressure)
    )
    limit_pct = np.where(unproven, _UNPROVEN_LOAD_PCT, 100.0)
    if settings.inference_load_pct is not None:
        limit_pct[:] = settings.inference_load_pct
    crowded = second_server & (burst > limit_pct / 100 + _ROUNDING)

    # Each SLO must be expected to hold, by the latency that its service has shown.
    pressed = second_server & (burst > _bearable(gpus, demand, 0) + _ROUNDING)
    together = np.where(gpus.total(serving) + serves > 1, burst, served)
    disturbed = ((gpus.total(training) > 0) | trains) & (together > _bearable(gpus, demand, 1))

    # Training gets what the servers leave.
    trained = gpus.total(tenants.mean * training) + load.mean * trains
    guessed = gpus.total(tenants.guessed * tenants.has_slo) + (
        demand.has_slo and not demand.load_known
    )
    left = 1 - served + guessed * (1 - _UNKNOWN_SERVER_LOAD) * ~second_server
    slowdown = np.maximum(trained / np.maximum(left, 0.01), 1)
    budget = _tightest(gpus, training, tenants.slowdown_beside_inference)
    if trains:
        budget = np.minimum(budget, demand.slowdown_beside_inference)
    starved = slowdown > budget + _ROUNDING

    # No controller stands between two trainers, or guards a server that has no SLO.
    among_trainers = np.minimum(
        _tightest(gpus, training, tenants.slowdown), demand.slowdown_beside_training
    )
    rivals = (gpus.total(training) > 0) & trains & (trained > among_trainers + _ROUNDING)
    unguarded = _tightest(gpus, serving & ~tenants.has_slo, tenants.slowdown)
    if serves and not demand.has_slo:
        unguarded = np.minimum(unguarded, demand.slowdown_beside_training)
    exposed = served + trained > unguarded + _ROUNDING

    # An SLO is held by pausing training, so the two meet only where that can be done.
    guarded = (gpus.total(tenants.has_slo) > 0) | demand.has_slo
    stubborn = (gpus.total(training & ~tenants.holdable) > 0) | (trains and not demand.holdable)
    unpausable = guarded & stubborn

    def explain(index: int) -> str:
        if unpausable[index]:
            return "an interactive or set back job cannot be paused, so it shares with no SLO"
        if disturbed[index]:
            return "an SLO was missed before beside such training and servers"
        if second_server[index] and (crowded[index] or pressed[index] or not trained[index]):
            reach = f"inference loads would reach {burst[index]:.0%}"
            if crowded[index]:
                return f"{reach}, over {limit_pct[index]:g}%"
            if pressed[index]:
                return f"{reach}, at which an SLO would be missed"
            if unproven[index]:
                return f"{reach}, within {limit_pct[index]:g}%"
            return f"{reach}, at which their SLOs should hold"
        if exposed[index]:
            total = served[index] + trained[index]
            return f"loads sum to {total:.0%}, and inference without --colo-slo is not protected"
        if rivals[index]:
            return f"training loads sum to {trained[index]:.0%}"
        relation = "over" if starved[index] else "within"
        return (
            f"inference leaves {max(left[index], 0):.0%} of the GPU, "
            f"slowing training {slowdown[index]:.2f} times, {relation} {budget[index]:g}"
        )

    refused = crowded | pressed | disturbed | starved | rivals | exposed | unpausable
    return Verdict(~refused, slowdown + served, explain, last_resort=hoped > 0)


def _bearable(gpus: Candidates, demand: Demand, column: int) -> Floats:
    """The most load of all servers together that each of them bears, by a column of Headroom."""
    tenants = gpus.tenants
    theirs = gpus.least(most_load(tenants.mean, tenants.headroom[:, column]))
    result: Floats = np.minimum(theirs, most_load(demand.load.mean, demand.headroom[column]))
    return result


def _tightest(gpus: Candidates, among: Mask, budgets: Floats) -> Floats:
    return gpus.least(np.where(among, budgets, np.inf))
