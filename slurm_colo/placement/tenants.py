"""The running jobs, one row for each on each of its GPUs, in columns that numpy can sum."""

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.profile import POINTS, WARMUP_S

_PRIOR_SAMPLES = 8  # a profile weighs as much as this many of the job's own samples

_COLUMNS = {
    "gpu": np.intp,  # -1 in a free row
    "inference": bool,
    "has_slo": bool,
    "load_known": bool,
    "slowdown": float,
    "slowdown_beside_inference": float,
    "elapsed_s": float,
    # From the profile
    "prior_mean": float,
    "prior_variance": float,
    "prior_doubt": float,
    "first": float,
    "peak": float,
    "p80": float,
    "warmup_s": float,
    "step_s": float,
    # Of its own samples after the warm-up
    "count": float,
    "sum": float,
    "sum_squares": float,
}


class Tenants:
    def __init__(self, min_run_s: float) -> None:
        self.table = np.zeros(0, dtype=list(_COLUMNS.items()))
        self.shapes = np.zeros((0, POINTS + 1))
        self._free: list[int] = []
        self._warmup_s = min(WARMUP_S, min_run_s)

    def add(self, gpu: int, demand: Demand) -> int:
        if not self._free:
            self._grow()
        row, load = self._free.pop(), demand.load
        self.table[row] = (
            gpu, demand.inference, demand.has_slo, demand.load_known,
            demand.slowdown_beside_training, demand.slowdown_beside_inference, 0,
            load.mean, load.variance, load.doubt, load.first, load.peak, load.p80,
            load.warmup_s or self._warmup_s, load.step_s, 0, 0, 0,
        )  # fmt: skip
        self.shapes[row] = np.nan
        if load.shape is not None:
            self.shapes[row, :POINTS] = load.shape
        return row

    def remove(self, row: int) -> None:
        self.table["gpu"][row] = -1
        self._free.append(row)

    def observe(self, row: int, samples: Floats, interval_s: float) -> None:
        tenant = self.table[row]
        steady = samples[int(tenant["warmup_s"] / interval_s) :]
        steady = steady[~np.isnan(steady)]
        tenant["count"], tenant["sum"] = steady.size, steady.sum()
        tenant["sum_squares"] = steady @ steady
        tenant["elapsed_s"] = samples.size * interval_s

    def trust(self, rows: Ints) -> Floats:
        count = self.table["count"][rows]
        return np.where(
            self.table["load_known"][rows],
            count / (count + _PRIOR_SAMPLES),
            np.minimum(1, count / _PRIOR_SAMPLES),
        )

    def moments(self, rows: Ints) -> tuple[Floats, Floats, Floats]:
        table, trust = self.table[rows], self.trust(rows)
        count = np.maximum(table["count"], 1)
        mean = table["sum"] / count
        variance = np.maximum(table["sum_squares"] / count - mean**2, 0)
        return (
            trust * mean + (1 - trust) * table["prior_mean"],
            trust * variance + (1 - trust) * table["prior_variance"],
            (1 - trust) * table["prior_doubt"],
        )

    def _grow(self) -> None:
        size = len(self.table)
        more = max(size // 2, 16)
        self.table = np.concatenate([self.table, np.zeros(more, self.table.dtype)])
        self.table["gpu"][size:] = -1
        self.shapes = np.concatenate([self.shapes, np.zeros((more, POINTS + 1))])
        self._free = list(range(size + more - 1, size - 1, -1))
