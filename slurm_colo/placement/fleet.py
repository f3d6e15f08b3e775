"""The GPUs, their tenants, and the decision for one more job."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.config import PlacementSettings
from slurm_colo.model import SHARDS_PER_GPU, Run, format_size
from slurm_colo.placement import inference, published
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand, Lends
from slurm_colo.placement.group import Links, pick_group
from slurm_colo.placement.headroom import Headroom
from slurm_colo.placement.joint import joint
from slurm_colo.placement.ledger import CLAIMED, RESERVED, USED, Ledger
from slurm_colo.placement.load_table import LoadTable
from slurm_colo.placement.profile import samples_of
from slurm_colo.placement.span import Span, pick_span

Policy = Callable[[Candidates, Demand, PlacementSettings], Verdict]
Eligible = Collection[int] | Mask | None

# Training goes beside training if it can, where it puts no SLO at risk, then alone, and into room
# that another job may want back only at the last.
_INFERENCE_COST, _OPENING_COST, _LAST_RESORT_COST = 1e4, 1e5, 1e6
_NEARLY_ALL = 0.95
_TRIAL_ROOM = 0.7  # of a GPU: what a job of unknown size needs in order to try
_SWAP_TRIAL_ROOM = 0.9  # more, since one that proves larger cannot go to another GPU
# Slurm cannot shrink a running job's shards, so one is left over for each of a GPU's first tenants.
_SEATS = 9
_SHARING_POLICIES: dict[str, Policy] = {
    "peak": published.peak,
    "first": published.first,
    "mean": published.mean,
    "corrgpu": published.corrgpu,
    "cbp": published.cbp,
    "pp": published.pp,
    "joint": joint,
    "shards": published.shards,
}


class Action(StrEnum):
    """Best first."""

    JOIN = "join"
    OPEN = "open"
    BORROW = "borrow"  # or join on a guess
    WAIT = "wait"


class Decision(Struct, frozen=True):
    action: Action
    reason: str  # why it may share, or why not
    gpu: int | None = None
    memory_mib: int = 0
    shards: int = 0
    neighbours: tuple[str, ...] = ()
    correlation: float | None = None
    limit_mib: int = 0  # of a job that comes into another's claim, and so must give way
    swaps: bool = False  # it gives way by being swapped out


@dataclass(slots=True)
class _Offer:
    """What each GPU would mean for one job."""

    memory_mib: Floats
    cost: Floats  # infinite where the job cannot go
    serving: Mask  # these masks may be one array, so they are replaced and never changed
    borrows: Mask
    last_resort: Mask
    allowed: Mask
    large: Mask  # of those, the ones that would hold it if they were empty
    roomy: Mask  # of those in use, the ones where its memory fits
    verdicts: list[tuple[Candidates, Verdict]] = field(default_factory=list)
    swap_room_mib: Floats | None = None  # 0 where it would not borrow by swapping


class Fleet:
    """`shards`: into how many equal parts Slurm divides a GPU. By default there is no such count.
    The ledger alone decides what fits, and shards only say who pays for the GPU.

    `min_run_s`: how long a job must run before its samples count.
    `crowded`: an empty GPU is never to be had unless all else fails, as in a full cluster.
    `explains`: decisions come with their reasons. Nobody reads those of a replay.
    """

    def __init__(
        self,
        memory_mib: Sequence[int],
        settings: PlacementSettings,
        *,
        shards: int | None = None,
        min_run_s: float = 300.0,
        crowded: bool = False,
        explains: bool = True,
    ) -> None:
        self._settings, self._shards, self.explains = settings, shards, explains
        self._shares = settings.policy != "exclusive"
        self._last_resort_cost = _OPENING_COST / 2 if crowded else _LAST_RESORT_COST
        self._opening_cost = -_OPENING_COST if settings.spread and not crowded else _OPENING_COST
        self._free_shards = np.zeros(0)
        self._empty, self._closed = np.zeros((2, 0), bool)
        self._jobs: list[dict[str, tuple[int, int]]] = []  # each tenant's row and shards
        self._rows: dict[str, set[int]] = {}  # by job
        self._servers: set[int] = set()  # their rows
        self._tenants = LoadTable(min_run_s)
        self.ledger = Ledger(min_run_s)
        self.extend(memory_mib)

    def __len__(self) -> int:
        return len(self._jobs)

    def extend(self, memory_mib: Sequence[int]) -> None:
        """Add empty GPUs."""
        offered = np.full(len(memory_mib), self._shards or np.inf)
        self.ledger.extend(np.array(memory_mib, float))
        size_mib = self.ledger.size_mib
        self._sizes_mib: list[int] = np.unique(size_mib).astype(int).tolist()
        # Of the empty GPUs, the smallest that holds all it wants is best, or else the largest.
        self._opening_costs = [
            self._opening_cost + np.where(size_mib >= wanted_mib, -1e3, 1e3) / size_mib.clip(1)
            for wanted_mib in (*self._sizes_mib, np.inf)
        ]
        self._nowhere = np.zeros(size_mib.size, bool)
        self._free_shards = np.append(self._free_shards, offered)
        self._empty = np.append(self._empty, np.ones(offered.size, bool))
        self._closed = np.append(self._closed, np.zeros(offered.size, bool))
        self._jobs += [{} for _ in memory_mib]

    def add(
        self,
        job: str,
        gpu: int,
        demand: Demand,
        *,
        run: Run | None = None,
        shards: int | None = None,
        limit_mib: int = 0,
        lends: Lends = Lends.NOTHING,
    ) -> int:
        """Record a tenant, with its run so far and the shards it holds. Returns a handle."""
        if job in self._jobs[gpu]:
            self.remove(job, gpu)
        row = self._tenants.add(gpu, demand)
        if run:
            self._tenants.catch_up(row, samples_of(run), run.interval_s)
        seen = (run.peak_mem_mib, run.duration_s) if run else (None, 0.0)
        self.ledger.add(row, gpu, demand, lends, limit_mib, *seen)
        if shards is None:
            shards = self._shards_of(demand.memory_mib or 0, gpu)
        self._jobs[gpu][job] = row, shards
        self._rows.setdefault(job, set()).add(row)
        self._count_ranks(job)
        if demand.inference:
            self._servers.add(row)
        self._free_shards[gpu] -= shards
        self._empty[gpu] = False
        return row

    def remove(self, job: str, gpu: int) -> None:
        row, shards = self._jobs[gpu].pop(job)
        self._tenants.remove(row)
        self.ledger.remove(row)
        self._rows[job].remove(row)
        self._servers.discard(row)
        self._count_ranks(job)
        self._free_shards[gpu] += shards
        self._empty[gpu] = not self._jobs[gpu]

    def advance(
        self, handles: Ints, loads: Floats, interval_s: float, memory_mib: Floats | None = None
    ) -> None:
        """Take in one more sample (0 to 1, or NaN) for each of many tenants."""
        if self._shares:
            self._tenants.advance(handles, loads, interval_s)
        if memory_mib is not None:
            self.ledger.advance(handles, memory_mib, interval_s)

    def set_swappable(self, job: str, gpu: int, residue_mib: int | None, *, dormant: bool) -> None:
        if held := self._jobs[gpu].get(job):
            self.ledger.set_swappable(held[0], residue_mib, dormant=dormant)

    def set_headroom(self, handle: int, headroom: Headroom) -> None:
        self._tenants.headroom[handle] = headroom

    def close_to_training(self, gpu: int, closed: bool = True) -> None:
        self._closed[gpu] = closed

    def holds_alone(self, memory_mib: int | None) -> Mask:
        """The empty GPUs that have so much free. For an unknown size, nearly all must be."""
        size_mib = self.ledger.size_mib
        free_mib = size_mib - self.ledger.stray_mib
        result: Mask = self._empty & (free_mib >= (memory_mib or _NEARLY_ALL * size_mib))
        return result

    def decide(self, demand: Demand, eligible: Eligible = None) -> Decision:
        offer = self._offer(demand, eligible)
        if not (len(self) and offer.cost[best := int(offer.cost.argmin())] < np.inf):
            return Decision(Action.WAIT, self._why_wait(demand, offer))
        return self._decision(best, demand, offer)

    def decide_group(
        self,
        demand: Demand,
        count: int,
        eligible: Eligible,
        node_of: Ints,
        links: Links,
        span: Span | None = None,
    ) -> list[Decision]:
        """A decision for each of `count` GPUs of each node, or a single one to wait."""
        nodes, node_of = span.nodes if span else 1, np.asarray(node_of)
        if count == nodes == 1:
            return [self.decide(demand, eligible)]
        if self._roomy_nodes(demand, count, node_of, eligible := self._mask(eligible)) >= nodes:
            demand = _ranked(demand, count * nodes)
            offer = self._offer(demand, eligible)
            if not np.count_nonzero(offer.cost < np.inf):
                return [Decision(Action.WAIT, self._why_wait(demand, offer))]
            # A pause on one GPU stalls every rank, so training yields to inference on just one.
            scarce = self._nowhere if demand.inference else offer.serving
            terms = offer.cost, scarce, count, node_of, links
            if gpus := pick_span(*terms, span) if span else pick_group(*terms):
                return [self._decision(gpu, demand, offer) for gpu in gpus]
        near = " below one switch or in one block" if span and span.switches else ""
        lacking = f"no {nodes} nodes{near} have the same" if span else "no node has"
        return [Decision(Action.WAIT, f"{lacking} {count} GPU{'s' * (count > 1)} with room for it")]

    def _roomy_nodes(self, demand: Demand, count: int, node_of: Ints, allowed: Mask) -> int:
        """A quick test, since in a long queue most jobs of several GPUs find no memory."""
        roomy = self._empty
        if self._shares and (demand.memory_mib or demand.may_borrow or demand.swaps):
            need_mib = demand.memory_mib or _TRIAL_ROOM * self.ledger.size_mib
            free_mib = self.ledger.free_mib[USED if demand.may_borrow or demand.swaps else CLAIMED]
            roomy = roomy | (free_mib >= need_mib)
            if demand.swaps:
                roomy |= self.ledger.room_by_swapping()[0] >= (demand.least_memory_mib or need_mib)
        return int(np.count_nonzero(np.bincount(node_of, roomy & allowed) >= count))

    def _shards_of(self, memory_mib: float, gpu: int) -> int:
        share = min(memory_mib / self.ledger.size_mib.item(gpu), 1)
        return math.ceil((self._shards or SHARDS_PER_GPU) * share - 1e-9)

    def _shards_to_hold(self, demand: Demand, memory_mib: int, gpu: int) -> int:
        """A job pays for its memory, as far as nobody else does. So no GPU is billed twice."""
        shards = self._shards_of(memory_mib, gpu)
        if not (demand.may_lend or demand.swaps) and memory_mib >= self.ledger.size_mib[gpu]:
            return shards
        left_over = max(_SEATS - len(self._jobs[gpu]) - 1, 0)
        return int(max(min(shards, self._free_shards.item(gpu) - left_over), 1))

    def _mask(self, eligible: Eligible) -> Mask:
        if isinstance(eligible, np.ndarray) and eligible.dtype == bool:
            return eligible
        allowed = np.full(len(self), eligible is None)
        if eligible is not None:
            allowed[np.fromiter(eligible, np.intp)] = True
        return allowed

    def _least_mib(self, demand: Demand) -> int:
        """A learned size may come from a larger GPU than any here. The largest is the best."""
        if demand.memory_declared or not self._sizes_mib:
            return demand.least_memory_mib
        return min(demand.least_memory_mib, self._sizes_mib[-1])

    def _offer(self, demand: Demand, eligible: Eligible) -> _Offer:
        size_mib, stray_mib = self.ledger.size_mib, self.ledger.stray_mib
        wanted_mib = np.minimum(demand.memory_mib, size_mib) if demand.memory_mib else size_mib
        allowed, sizes_mib, nowhere = self._mask(eligible), self._sizes_mib, self._nowhere
        least_mib = self._least_mib(demand)
        large = allowed & (size_mib >= least_mib) if bisect_left(sizes_mib, least_mib) else allowed

        vacant = large & self._empty
        opening = self._opening_costs[bisect_left(sizes_mib, demand.memory_mib or math.inf)]
        if self.ledger.has_stray:
            vacant &= (
                (stray_mib == 0) | self.holds_alone(None) | self.holds_alone(demand.memory_mib)
            )
            opening = opening + (stray_mib > 0)
        cost = np.where(vacant, opening, np.inf)
        offer = _Offer(wanted_mib, cost, nowhere, nowhere, nowhere, allowed, large, nowhere)
        if self._shares and (demand.memory_mib is not None or demand.may_borrow or demand.swaps):
            offer.roomy = (large & self._room_for(demand, offer)) > self._empty
            willing = offer.roomy if demand.inference else offer.roomy > self._closed
            if (gpus := willing.nonzero()[0]).size:
                self._offer_to_share(demand, gpus, offer)
        return offer

    def _room_for(self, demand: Demand, offer: _Offer) -> Mask:
        """Where its memory fits. It also notes in the offer on what terms."""
        free_mib, size_mib = self.ledger.free_mib, self.ledger.size_mib
        known, need_mib = demand.memory_mib is not None, offer.memory_mib
        seated = self._free_shards >= 1
        owns = seated & (need_mib <= free_mib[CLAIMED]) if known and demand.sure else self._nowhere
        if not (demand.may_borrow or demand.swaps):
            return owns
        if demand.may_borrow:
            fits = (need_mib if known else _TRIAL_ROOM * size_mib) <= free_mib[USED]
            offer.borrows = seated & fits & ~owns
        if demand.swaps:
            limit_mib = self._limit_by_swapping(demand, need_mib)
            swaps = seated & ~owns & (limit_mib > 0)
            offer.swap_room_mib = limit_mib * swaps
            offer.borrows = offer.borrows | swaps
        offer.last_resort = offer.borrows & ((need_mib > free_mib[RESERVED]) | (not known))
        result: Mask = owns | offer.borrows
        return result

    def _limit_by_swapping(self, demand: Demand, need_mib: Floats) -> Floats:
        """By GPU, and 0 where it cannot borrow so.

        Where the host could hold all that the GPU can, a job whose size is a guess may take that
        much. A wrong guess then only makes it wait, so the guess needs no margin.
        """
        size_mib, (most_mib, now_mib) = self.ledger.size_mib, self.ledger.room_by_swapping()
        room_mib = most_mib if demand.bursts else now_mib
        fits = (need_mib if demand.memory_mib else _SWAP_TRIAL_ROOM * size_mib) <= room_mib
        if demand.memory_declared:
            return most_mib * fits
        backed = self.ledger.free_mib[CLAIMED] + self.ledger.swap_mib >= size_mib
        if demand.least_memory_mib:
            backed &= demand.least_memory_mib <= room_mib
        else:
            backed &= fits & (most_mib >= _NEARLY_ALL * size_mib)
        # A job that cannot be run again would fail of a limit that is too low.
        return np.where(backed, size_mib, most_mib * (fits & demand.may_borrow))

    def _offer_to_share(self, demand: Demand, roomy: Ints, offer: _Offer) -> None:
        """Add the GPUs that the job may join, of those that have the memory."""
        self._tenants.refresh()
        spare = (self.ledger.free_mib[RESERVED] - offer.memory_mib) / self.ledger.size_mib
        gpus = Candidates(self._tenants, roomy, spare)
        policy = _SHARING_POLICIES[self._settings.policy]
        rounds = [(policy, gpus, 0.0)]
        if (self._servers or demand.inference) and policy is not published.shards:
            serving = inference.involved(gpus, demand)
            offer.serving = np.zeros(len(self), bool)
            offer.serving[gpus.gpus] = serving
            rounds = [
                (policy, gpus.only(~serving), 0.0),
                (inference.judge, gpus.only(serving), _INFERENCE_COST),
            ]
        for judge, group, extra_cost in rounds:
            if not group.gpus.size:
                continue
            offer.verdicts.append((group, verdict := judge(group, demand, self._settings)))
            if not np.count_nonzero(verdict.admitted):
                continue
            if verdict.last_resort is not False:
                offer.last_resort = offer.last_resort.copy()
                offer.last_resort[group.gpus] |= verdict.last_resort
            extra: Floats | float = extra_cost
            if offer.last_resort is not self._nowhere:
                extra = extra_cost + self._last_resort_cost * offer.last_resort[group.gpus]
            offer.cost[group.gpus] = np.where(verdict.admitted, verdict.cost + extra, np.inf)

    def _why_wait(self, demand: Demand, offer: _Offer) -> str:
        if not self.explains:
            return ""
        if not np.count_nonzero(offer.allowed):
            return "no GPU is available to this job"
        if not np.count_nonzero(offer.large):
            return f"no GPU available to it has {format_size(self._least_mib(demand))}"
        why = f"{self._why_alone(demand, offer)}, and no GPU is empty"
        if self.ledger.has_stray and self.ledger.stray_mib[offer.large].any():
            why += " (processes outside any job hold GPU memory; tell your admin)"
        return why

    def _why_alone(self, demand: Demand, offer: _Offer) -> str:
        if not self._shares:
            return "the site's policy is exclusive"
        unknown = "its memory use is not known yet, and it has no --colo-mem"
        if not np.count_nonzero(offer.roomy):
            if demand.memory_mib is None:
                return demand.note or unknown
            if not np.count_nonzero(offer.large & ~self._empty):
                return "there is no job to share with"
            return f"no GPU in use has {format_size(offer.memory_mib.max())} free"
        if not (verdicts := [verdict for _, verdict in offer.verdicts]):
            return "the GPUs with room cannot hold their SLO beside training"
        if not any(np.count_nonzero(verdict.admitted) for verdict in verdicts):
            return _refusal(demand, verdicts[-1])
        if np.count_nonzero(offer.cost[offer.roomy] < _OPENING_COST / 4):
            return "too few GPUs to share lie together on one node"
        if demand.memory_mib is None:
            return unknown
        return (
            "it would have to borrow its memory"
            if demand.may_borrow
            else "a server's load is not known yet"
        )

    def _decision(self, gpu: int, demand: Demand, offer: _Offer) -> Decision:
        memory_mib, limit_mib = int(offer.memory_mib[gpu]), 0
        swap_room_mib = 0 if offer.swap_room_mib is None else int(offer.swap_room_mib[gpu])
        if offer.borrows[gpu]:
            room_mib = swap_room_mib or int(self.ledger.free_mib[USED, gpu])
            limit_mib = memory_mib if demand.memory_declared else room_mib
            memory_mib = min(memory_mib, room_mib)
        shards = self._shards_to_hold(demand, memory_mib, gpu)
        for group, verdict in () if self._empty[gpu] else offer.verdicts:
            if np.count_nonzero(chosen := group.gpus == gpu):
                correlation = math.nan
                if demand.load.shape is not None:
                    correlation = float(group.only(chosen).correlation(demand.load)[0])
                return Decision(
                    Action.BORROW if offer.last_resort[gpu] else Action.JOIN,
                    verdict.explain(int(chosen.argmax())) if self.explains else "",
                    *(gpu, memory_mib, shards, tuple(self._jobs[gpu])),
                    None if math.isnan(correlation) else correlation,
                    limit_mib,
                    swaps=swap_room_mib > 0,
                )
        why = "the site spreads jobs while GPUs are free" if self._opening_cost < 0 else ""
        if self.explains and not why:
            why = self._why_alone(demand, offer)
        return Decision(Action.OPEN, why, gpu, memory_mib, shards)

    def _count_ranks(self, job: str) -> None:
        rows = self._rows[job]
        for row in rows:
            self._tenants.ranks[row] = len(rows)
        if not rows:
            del self._rows[job]


@lru_cache(maxsize=1024)
def _ranked(demand: Demand, ranks: int) -> Demand:
    return replace(demand, ranks=ranks)


def _refusal(demand: Demand, verdict: Verdict) -> str:
    reason = verdict.explain(int(verdict.cost.argmin()))
    if demand.load_known:
        return reason
    guess = "its load is a guess" if demand.inference else "it counts as 100% busy"
    return f"{reason} (with no history or --colo-util {guess})"
