"""The GPUs, their tenants, and the decision for one more job."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.model import Run
from slurm_colo.placement.arrays import Ints
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.profile import POINTS, samples_of, with_margin
from slurm_colo.placement.tenants import Tenants


class Action(StrEnum):
    JOIN = "join"
    OPEN = "open"
    WAIT = "wait"


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    reason: str
    gpu: int | None = None
    memory_mib: int = 0
    shards: int = 0
    neighbours: tuple[str, ...] = ()
    correlation: float | None = None


class Fleet:
    def __init__(
        self,
        memory_mib: Sequence[int],
        settings: PlacementSettings,
        *,
        shards: int | None = None,
        min_run_s: float = 300.0,
    ) -> None:
        self._settings, self._min_run_s = settings, min_run_s
        self._memory_mib = np.array(memory_mib, dtype=np.intp)
        self._shards = np.full(len(memory_mib), shards) if shards else self._memory_mib
        self._free = self._shards.copy()
        self._closed = np.zeros(len(memory_mib), dtype=bool)
        self._jobs: list[dict[str, tuple[int, int]]] = [{} for _ in memory_mib]
        self._tenants = Tenants(min_run_s)

    def add(
        self,
        job: str,
        gpu: int,
        demand: Demand,
        *,
        run: Run | None = None,
        shards: int | None = None,
    ) -> None:
        row = self._tenants.add(gpu, demand)
        memory_mib = demand.memory_mib
        if run:
            self._tenants.observe(row, samples_of(run), run.interval_s)
            if memory_mib is None and run.peak_mem_mib and run.duration_s >= self._min_run_s:
                memory_mib = with_margin(run.peak_mem_mib, similar=True)
        held = max(shards or 0, int(self._need(memory_mib)[gpu]))
        self._jobs[gpu][job] = row, held
        self._free[gpu] -= held

    def remove(self, job: str, gpu: int) -> None:
        row, held = self._jobs[gpu].pop(job)
        self._tenants.remove(row)
        self._free[gpu] += held

    def close_to_training(self, gpu: int, closed: bool = True) -> None:
        self._closed[gpu] = closed

    def decide(self, demand: Demand, eligible: Collection[int] | None = None) -> Decision:
        allowed = np.ones(len(self._jobs), dtype=bool)
        if eligible is not None:
            allowed[:] = False
            allowed[list(eligible)] = True
        need, empty = self._need(demand.memory_mib), self._free == self._shards
        reason = "no GPU in use has the memory free"
        if demand.memory_mib is None:
            reason = "no history and no --colo-mem"
        elif self._settings.policy != "exclusive":
            for gpu in np.flatnonzero(allowed & ~empty & (need <= self._free)).tolist():
                if self._closed[gpu] and not demand.inference:
                    continue
                ok, reason, correlation = self._judge(gpu, demand)
                if ok:
                    return Decision(
                        Action.JOIN,
                        reason,
                        gpu,
                        demand.memory_mib,
                        int(need[gpu]),
                        tuple(self._jobs[gpu]),
                        correlation,
                    )
        for gpu in np.flatnonzero(
            allowed & empty & (self._memory_mib >= demand.least_memory_mib)
        ).tolist():
            size = int(self._memory_mib[gpu])
            return Decision(
                Action.OPEN, reason, gpu, min(demand.memory_mib or size, size), int(need[gpu])
            )
        return Decision(Action.WAIT, f"{reason}, and no GPU is empty")

    def _judge(self, gpu: int, demand: Demand) -> tuple[bool, str, float | None]:
        rows = np.array([row for row, _ in self._jobs[gpu].values()])
        table, load = self._tenants.table[rows], demand.load
        mean, variance, _ = self._tenants.moments(rows)
        total = mean.sum() + load.mean
        if demand.inference and table["inference"].any():
            return total <= 0.7, f"the loads sum to {total:.0%}", None
        if demand.has_slo or table["has_slo"].any():
            return True, "training yields to the SLO", None
        correlation = None
        if load.shape is not None:
            at = (table["elapsed_s"][:, None] + np.arange(POINTS) * load.step_s) / table["step_s"][
                :, None
            ]
            theirs = self._tenants.shapes[rows[:, None], np.minimum(at.astype(int), POINTS)].sum(0)
            both = ~np.isnan(theirs + load.shape)
            if both.sum() > 3 and min(theirs[both].std(), load.shape[both].std()) > 0.05:
                correlation = float(np.corrcoef(theirs[both], load.shape[both])[0, 1])
        if self._settings.policy == "corrgpu":
            return (
                total < 1 and (correlation or -1) < self._settings.alpha,
                f"the loads sum to {total:.0%}",
                correlation,
            )
        slowdown = (
            1 + total + np.sqrt((total - 1) ** 2 + 0.64 * (variance.sum() + load.variance))
        ) / 2
        return (
            slowdown <= min(demand.slowdown_beside_training, table["slowdown"].min()),
            f"expected slowdown {slowdown:.2f}",
            correlation,
        )

    def _need(self, memory_mib: int | None) -> Ints:
        if memory_mib is None:
            return self._shards
        return np.minimum(-(-memory_mib * self._shards // self._memory_mib), self._shards)
