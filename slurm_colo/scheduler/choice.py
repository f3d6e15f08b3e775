"""The best GPUs for one job, among those that it may take."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.model import Role
from slurm_colo.placement import Action, Decision, Demand
from slurm_colo.placement.arrays import Mask
from slurm_colo.placement.span import Span, Switches
from slurm_colo.rpc.messages import GpuStatus
from slurm_colo.scheduler.needs import adapted
from slurm_colo.scheduler.pool import Pool
from slurm_colo.scheduler.snapshot import Demands, DemandUnknownError
from slurm_colo.scheduler.waiter import Waiter

_PREFERENCE = {action: place for place, action in enumerate(Action)}


class Choice(Struct, frozen=True):
    """A decision for each of the job's GPUs. Without `gpus`, the one decision is to wait."""

    decisions: Sequence[Decision]
    gpus: Sequence[GpuStatus]
    demand: Demand

    @property
    def nodes(self) -> str:
        return ",".join(dict.fromkeys(gpu.node for gpu in self.gpus))

    @property
    def numbers(self) -> list[int]:
        return sorted({gpu.index for gpu in self.gpus})

    @property
    def limit_mib(self) -> int:
        """A job that borrows on any of its GPUs is a borrower, with one limit for all."""
        return min((each.limit_mib for each in self.decisions if each.limit_mib), default=0)

    @property
    def billed_pct(self) -> int:
        """Of each GPU: what it reserves, or as a borrower of unknown size, what it may take."""
        sizes = [each.memory_mib for each in self.decisions]
        mib = max(min(sizes), 0 if self.demand.memory_mib else self.limit_mib)
        return min(max(math.ceil(100 * mib / self.gpus[0].total_mib), 1), 100)


def choose(
    pool: Pool, waiter: Waiter, demands: Demands, eligible: Mask, switches: Switches
) -> Choice:
    """A server goes to another node than its replicas if it can, and else to another GPU."""
    choice = _choose(pool, waiter, demands, eligible, switches)  # it tells the job's program
    if not choice.gpus or waiter.request.options.role is not Role.INFER:
        return choice
    taken = pool.among(pool.replicas(waiter.job, waiter.request))
    for near in np.isin(pool.node_of, pool.node_of[taken]), taken:
        if not any(near[pool.slots[gpu.node, gpu.index]] for gpu in choice.gpus):
            break
        if (far := eligible & ~near).any() and (
            apart := _choose(pool, waiter, demands, far, switches)
        ).gpus:
            opens = "it is kept apart from its service's other replicas"
            decisions = [
                replace(d, reason=d.reason if d.neighbours else opens) for d in apart.decisions
            ]
            return replace(apart, decisions=decisions)
    return choice


def _choose(
    pool: Pool, waiter: Waiter, demands: Demands, eligible: Mask, switches: Switches
) -> Choice:
    """Prefer joining a GPU, then opening one. A job's demand differs by GPU model.

    If its demand cannot be looked up, it gets what a job without history would. Where that is
    nothing, DemandUnknownError is raised: there may well be room for it.
    """
    job, request, options = waiter.job, waiter.request, waiter.request.options
    if options.mem_mib and not demands.knows(job, request):
        # A look-up is dear, and needless if the job would not fit even without any load.
        lightest = Demand.of(replace(options, util_pct=options.util_pct or 0))
        if not (choice := _decide(pool, waiter, lightest, eligible, switches)).gpus:
            return choice
    try:
        choices = [
            _decide(pool, waiter, demands.of(job, request, model), wanted, switches)
            for model, of_model in pool.models.items()
            if np.count_nonzero(wanted := eligible & of_model)
        ]
    except DemandUnknownError:
        if (choice := _decide(pool, waiter, Demand.of(options), eligible, switches)).gpus:
            return choice
        raise
    if len(choices) == 1:
        return choices[0]
    return min(choices, key=lambda choice: max(_PREFERENCE[d.action] for d in choice.decisions))


def _decide(
    pool: Pool, waiter: Waiter, demand: Demand, eligible: Mask, switches: Switches
) -> Choice:
    demand = adapted(demand, waiter.job, waiter.request, waiter.setbacks, pool.settings)
    count, nodes = waiter.request.gpus, waiter.request.node_count
    span = Span(nodes, pool.index_of, switches) if nodes > 1 else None
    decisions = pool.fleet.decide_group(demand, count, eligible, pool.node_of, pool.links, span)
    gpus = [pool.gpus[decision.gpu] for decision in decisions if decision.gpu is not None]
    return Choice(decisions, gpus, demand)
