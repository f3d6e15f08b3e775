"""The GPUs, their tenants, and the decision for one more job."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.model import Run, format_size
from slurm_colo.placement import inference, published
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.joint import joint
from slurm_colo.placement.profile import samples_of, with_margin
from slurm_colo.placement.tenants import Tenants

Policy = Callable[[Candidates, Demand, PlacementSettings], Verdict]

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
        self._memory_mib, self._shards, self._free = np.zeros((3, 0), np.intp)
        self._empty, self._closed = np.zeros((2, 0), bool)
        self._jobs: list[dict[str, tuple[int, int]]] = []  # each tenant's row and shards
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
        self._free[gpu] -= held
        self._empty[gpu] = False
        return row

    def remove(self, job: str, gpu: int) -> None:
        row, held = self._jobs[gpu].pop(job)
        self._tenants.remove(row)
        self._free[gpu] += held
        self._empty[gpu] = not self._jobs[gpu]

    def advance(self, handles: Ints, loads: Floats, interval_s: float) -> None:
        """Take in one more sample (0 to 1, or NaN) for each of many tenants."""
        self._tenants.advance(handles, loads, interval_s)

    def close_to_training(self, gpu: int, closed: bool = True) -> None:
        self._closed[gpu] = closed

    def decide(self, demand: Demand, eligible: Collection[int] | Mask | None = None) -> Decision:
        allowed = self._mask(eligible)
        if not allowed.any():
            return Decision(Action.WAIT, "no GPU is available to this job")
        # A learned size may come from a larger GPU than any here. The largest is the best we have.
        least_mib = demand.least_memory_mib
        if not demand.memory_declared:
            least_mib = min(least_mib, int(self._memory_mib.max()))
        allowed &= self._memory_mib >= least_mib
        if not allowed.any():
            return Decision(Action.WAIT, f"no GPU available to it has {format_size(least_mib)}")
        wanted_mib = np.minimum(demand.memory_mib or self._memory_mib, self._memory_mib)
        need = np.ceil(wanted_mib * self._shards / self._memory_mib).astype(np.intp)

        gpu, reason, correlation = self._share(demand, allowed & ~self._empty, need)
        action = Action.JOIN
        if gpu is None:
            empty = (allowed & self._empty).nonzero()[0]
            if not empty.size:
                return Decision(Action.WAIT, f"{reason}, and no GPU is empty")
            # The smallest that holds all it wants, or else the largest.
            best = (self._memory_mib[empty] * 1e-9 - wanted_mib[empty]).argmin()
            action, gpu = Action.OPEN, int(empty[best])
        neighbours = tuple(self._jobs[gpu])
        return Decision(
            action, reason, gpu, int(wanted_mib[gpu]), int(need[gpu]), neighbours, correlation
        )

    def _mask(self, eligible: Collection[int] | Mask | None) -> Mask:
        if isinstance(eligible, np.ndarray) and eligible.dtype == bool:
            return eligible.copy()
        allowed = np.full(len(self), eligible is None)
        if eligible is not None:
            allowed[np.fromiter(eligible, np.intp)] = True
        return allowed

    def _share(
        self, demand: Demand, in_use: Mask, need: Ints
    ) -> tuple[int | None, str, float | None]:
        """The GPU to join, if any, the reason, and the correlation with its tenants."""
        if self._settings.policy == "exclusive":
            return None, "the site's policy is exclusive", None
        if demand.memory_mib is None:
            return None, "its memory use is not known yet, and it has no --colo-mem", None
        if not in_use.any():
            return None, "there is no job to share with", None
        roomy = in_use & (need <= self._free)
        if not roomy.any():
            return None, f"no GPU in use has {format_size(demand.memory_mib)} free", None
        if not demand.inference:
            roomy &= ~self._closed
            if not roomy.any():
                return None, "the GPUs with room cannot hold their SLO beside training", None
        self._tenants.refresh()
        return self._choose(
            Candidates.of(self._tenants, roomy, (self._free - need) / self._shards), demand
        )

    def _choose(self, gpus: Candidates, demand: Demand) -> tuple[int | None, str, float | None]:
        policy = _SHARING_POLICIES[self._settings.policy]
        rounds = [(policy, gpus)]
        if (serving := inference.involved(gpus, demand)).any():
            # Training goes beside training if it can, where it puts no SLO at risk.
            rounds = [(policy, gpus.only(~serving)), (inference.judge, gpus.only(serving))]
        reason = ""
        for judge, group in rounds:
            if not group.gpus.size:
                continue
            admitted, cost, explain = judge(group, demand, self._settings)
            if admitted.any():
                best = int(np.where(admitted, cost, np.inf).argmin())
                chosen = group.only(group.gpus == group.gpus[best])
                correlation = float(chosen.correlation(demand.load)[0])
                shown = None if math.isnan(correlation) else correlation
                return int(group.gpus[best]), explain(best), shown
            reason = explain(int(cost.argmin()))
        if not demand.load_known:
            guess = "its load is a guess" if demand.has_slo else "it counts as 100% busy"
            reason += f" (with no history or --colo-util {guess})"
        return None, reason, None
