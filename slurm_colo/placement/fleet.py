"""The GPUs, their tenants, and the decision for one more job."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.model import Run, format_size
from slurm_colo.placement import inference, published
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.group import Links, pick_group
from slurm_colo.placement.joint import joint
from slurm_colo.placement.profile import samples_of, with_margin
from slurm_colo.placement.tenants import Tenants

Policy = Callable[[Candidates, Demand, PlacementSettings], Verdict]
Eligible = Collection[int] | Mask | None

# Training goes beside training if it can, where it puts no SLO at risk, and alone only at the last.
_INFERENCE_COST = 1e4
_OPENING_COST = 1e5
_NEARLY_ALL = 0.95
_SHARING_POLICIES: dict[str, Policy] = {
    "peak": published.peak,
    "first": published.first,
    "mean": published.mean,
    "corrgpu": published.corrgpu,
    "cbp": published.cbp,
    "pp": published.pp,
    "joint": joint,
}


class Action(StrEnum):
    JOIN = "join"
    OPEN = "open"
    WAIT = "wait"


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    reason: str  # why it may share, or why not
    gpu: int | None = None
    memory_mib: int = 0
    shards: int = 0
    neighbours: tuple[str, ...] = ()
    correlation: float | None = None


@dataclass(slots=True)
class _Offer:
    """What each GPU would mean for one job."""

    memory_mib: Ints
    shards: Ints
    cost: Floats  # infinite where the job cannot go
    serving: Mask
    verdicts: list[tuple[Candidates, Verdict]] = field(default_factory=list)
    why_alone: str = ""
    why_wait: str = ""


class Fleet:
    """`shards`: into how many equal parts a GPU's memory is reserved; by default, single MiB.

    `min_run_s`: how long a job without history must run before its samples count.
    """

    def __init__(
        self,
        memory_mib: Sequence[int],
        settings: PlacementSettings,
        *,
        shards: int | None = None,
        min_run_s: float = 300.0,
    ) -> None:
        self._settings, self._min_run_s, self._shards_each = settings, min_run_s, shards
        self._memory_mib, self._shards, self._free, self._stray = np.zeros((4, 0), np.intp)
        self._empty, self._closed = np.zeros((2, 0), bool)
        self._jobs: list[dict[str, tuple[int, int]]] = []  # each tenant's row and shards
        self._rows: dict[str, set[int]] = {}  # by job
        self._tenants = Tenants(min_run_s)
        self.extend(memory_mib)

    def __len__(self) -> int:
        return len(self._jobs)

    def extend(self, memory_mib: Sequence[int]) -> None:
        """Add empty GPUs."""
        shards = np.array([self._shards_each or size for size in memory_mib], np.intp)
        self._memory_mib = np.append(self._memory_mib, np.array(memory_mib, np.intp))
        self._shards = np.append(self._shards, shards)
        self._free = np.append(self._free, shards)
        self._stray = np.append(self._stray, np.zeros_like(shards))
        self._empty = np.append(self._empty, np.ones(shards.size, bool))
        self._closed = np.append(self._closed, np.zeros(shards.size, bool))
        self._jobs += [{} for _ in memory_mib]

    def add(
        self,
        job: str,
        gpu: int,
        demand: Demand,
        *,
        run: Run | None = None,
        shards: int | None = None,
    ) -> int:
        """Record a tenant, with its run so far and the shards it holds. Returns a handle."""
        if job in self._jobs[gpu]:
            self.remove(job, gpu)
        row = self._tenants.add(gpu, demand)
        memory_mib = demand.memory_mib
        if run:
            self._tenants.catch_up(row, samples_of(run), run.interval_s)
            if run.peak_mem_mib and memory_mib:
                memory_mib = max(memory_mib, run.peak_mem_mib)
            elif run.peak_mem_mib and run.duration_s >= self._min_run_s:
                memory_mib = with_margin(run.peak_mem_mib, similar=True)
        total, size_mib = int(self._shards[gpu]), int(self._memory_mib[gpu])
        held = max(shards or 0, min(math.ceil((memory_mib or size_mib) * total / size_mib), total))
        self._jobs[gpu][job] = row, held
        self._rows.setdefault(job, set()).add(row)
        self._count_ranks(job)
        self._free[gpu] -= held
        self._empty[gpu] = False
        return row

    def remove(self, job: str, gpu: int) -> None:
        row, held = self._jobs[gpu].pop(job)
        self._tenants.remove(row)
        self._rows[job].remove(row)
        self._count_ranks(job)
        self._free[gpu] += held
        self._empty[gpu] = not self._jobs[gpu]

    def advance(self, handles: Ints, loads: Floats, interval_s: float) -> None:
        """Take in one more sample (0 to 1, or NaN) for each of many tenants."""
        self._tenants.advance(handles, loads, interval_s)

    def close_to_training(self, gpu: int, closed: bool = True) -> None:
        self._closed[gpu] = closed

    def set_stray(self, gpu: int, memory_mib: int) -> None:
        """Memory that is in use, but by no tenant: a process that its job left behind."""
        if memory_mib or self._stray[gpu]:
            stray = math.ceil(memory_mib * self._shards[gpu] / self._memory_mib[gpu])
            self._free[gpu] += self._stray[gpu] - stray
            self._stray[gpu] = stray

    def held(self, gpu: int) -> int:
        return int(self._shards[gpu] - self._free[gpu])

    def holds_alone(self, memory_mib: int | None) -> Mask:
        """The empty GPUs that have so much free. For an unknown size, nearly all must be."""
        wanted = memory_mib / self._memory_mib if memory_mib else _NEARLY_ALL
        result: Mask = self._empty & (self._free >= wanted * self._shards)
        return result

    def decide(self, demand: Demand, eligible: Eligible = None) -> Decision:
        offer = self._offer(demand, eligible)
        if not np.isfinite(offer.cost).any():
            return Decision(Action.WAIT, offer.why_wait)
        return self._decision(int(offer.cost.argmin()), demand, offer)

    def decide_group(
        self, demand: Demand, count: int, eligible: Eligible, node_of: Ints, links: Links
    ) -> list[Decision]:
        """A decision for each of `count` GPUs of one node, or a single one to wait."""
        if count == 1:
            return [self.decide(demand, eligible)]
        demand = replace(demand, ranks=count)
        offer = self._offer(demand, eligible)
        # A pause on one GPU stalls every rank, so training yields to inference on just one.
        scarce = offer.serving & (not demand.inference)
        if gpus := pick_group(offer.cost, scarce, count, np.asarray(node_of), links):
            return [self._decision(gpu, demand, offer) for gpu in gpus]
        if np.isfinite(offer.cost).any():
            return [Decision(Action.WAIT, f"no node has {count} GPUs with room for it")]
        return [Decision(Action.WAIT, offer.why_wait)]

    def _mask(self, eligible: Eligible) -> Mask:
        if isinstance(eligible, np.ndarray) and eligible.dtype == bool:
            return eligible.copy()
        allowed = np.full(len(self), eligible is None)
        if eligible is not None:
            allowed[np.fromiter(eligible, np.intp)] = True
        return allowed

    def _offer(self, demand: Demand, eligible: Eligible) -> _Offer:
        wanted_mib = np.minimum(demand.memory_mib or self._memory_mib, self._memory_mib)
        need = np.ceil(wanted_mib * self._shards / self._memory_mib).astype(np.intp)
        offer = _Offer(wanted_mib, need, np.full(len(self), np.inf), np.zeros(len(self), bool))
        allowed = self._mask(eligible)
        if not allowed.any():
            offer.why_wait = "no GPU is available to this job"
            return offer
        # A learned size may come from a larger GPU than any here. The largest is the best we have.
        least_mib = demand.least_memory_mib
        if not demand.memory_declared:
            least_mib = min(least_mib, int(self._memory_mib.max()))
        allowed &= self._memory_mib >= least_mib
        if not allowed.any():
            offer.why_wait = f"no GPU available to it has {format_size(least_mib)}"
            return offer

        # Of the empty GPUs, the smallest that holds all it wants is best, or else the largest.
        vacant = allowed & self._empty
        if soiled := self._stray.any():
            vacant &= (self._stray == 0) | self.holds_alone(demand.memory_mib)
        empty = vacant.nonzero()[0]
        size_mib = self._memory_mib[empty]
        offer.cost[empty] = _OPENING_COST + np.where(
            size_mib >= (demand.memory_mib or np.inf), -1e3 / size_mib, 1e3 / size_mib
        )
        if soiled:
            offer.cost[empty] += self._stray[empty] > 0
        offer.why_alone = self._offer_to_share(demand, allowed & ~self._empty, offer)
        offer.why_wait = f"{offer.why_alone}, and no GPU is empty"
        if soiled and self._stray[allowed].any():
            offer.why_wait += " (processes outside any job hold GPU memory; tell your admin)"
        return offer

    def _offer_to_share(self, demand: Demand, in_use: Mask, offer: _Offer) -> str:
        """Add the GPUs that the job may join. Returns what to say if it joins none."""
        if self._settings.policy == "exclusive":
            return "the site's policy is exclusive"
        if demand.memory_mib is None:
            return "its memory use is not known yet, and it has no --colo-mem"
        if not in_use.any():
            return "there is no job to share with"
        roomy = in_use & (offer.shards <= self._free)
        if not roomy.any():
            return f"no GPU in use has {format_size(demand.memory_mib)} free"
        if not demand.inference:
            roomy &= ~self._closed
            if not roomy.any():
                return "the GPUs with room cannot hold their SLO beside training"

        self._tenants.refresh()
        gpus = Candidates.of(self._tenants, roomy, (self._free - offer.shards) / self._shards)
        policy = _SHARING_POLICIES[self._settings.policy]
        rounds = [(policy, gpus, 0.0)]
        if (serving := inference.involved(gpus, demand)).any():
            offer.serving[gpus.gpus] = serving
            rounds = [
                (policy, gpus.only(~serving), 0.0),
                (inference.judge, gpus.only(serving), _INFERENCE_COST),
            ]
        for judge, group, extra_cost in rounds:
            if group.gpus.size:
                verdict = judge(group, demand, self._settings)
                offer.cost[group.gpus] = np.where(
                    verdict.admitted, verdict.cost + extra_cost, np.inf
                )
                offer.verdicts.append((group, verdict))
        return _refusal(demand, [verdict for _, verdict in offer.verdicts])

    def _decision(self, gpu: int, demand: Demand, offer: _Offer) -> Decision:
        size = int(offer.memory_mib[gpu]), int(offer.shards[gpu])
        for group, verdict in offer.verdicts:
            if (chosen := group.gpus == gpu).any():
                reason = verdict.explain(int(chosen.argmax()))
                correlation = float(group.only(chosen).correlation(demand.load)[0])
                shown = None if math.isnan(correlation) else correlation
                return Decision(Action.JOIN, reason, gpu, *size, tuple(self._jobs[gpu]), shown)
        return Decision(Action.OPEN, offer.why_alone, gpu, *size)

    def _count_ranks(self, job: str) -> None:
        rows = self._rows[job]
        for row in rows:
            self._tenants.ranks[row] = len(rows)
        if not rows:
            del self._rows[job]


def _refusal(demand: Demand, verdicts: list[Verdict]) -> str:
    if any(verdict.admitted.any() for verdict in verdicts):
        return "too few GPUs to share lie together on one node"
    reason = verdicts[-1].explain(int(verdicts[-1].cost.argmin()))
    if demand.load_known:
        return reason
    guess = "its load is a guess" if demand.has_slo else "it counts as 100% busy"
    return f"{reason} (with no history or --colo-util {guess})"
