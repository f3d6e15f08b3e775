"""What became of a workload under one policy."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints, Mask

Standing = Literal["owner", "outgrown", "borrower"]  # outgrown: an owner past its reservation


class Serving(NamedTuple):
    violations_pct: float  # of SLO jobs' time, spent missing an SLO that they would meet alone
    missed_alone: int  # jobs whose SLO is out of reach even on a GPU of their own
    moved_pct: float = 0.0  # of the servers, those restarted elsewhere for an SLO


@dataclass(frozen=True, slots=True, eq=False)
class Outcome:
    times_s: Floats
    in_use: Ints  # GPUs with a job, from each of those times on
    # For each job:
    gpus: list[list[int]]
    arrival_s: Floats
    start_s: Floats  # of its last run
    wait_s: Floats  # all its time in the queue
    slowdown: Floats  # submit to end, over its time alone
    late: Mask
    slowed: Mask  # its last run took longer than it accepts, by more than a step
    shared: Mask
    failed: Mask
    restarted: Mask
    redone_pct: float  # of all the work
    correlations: Floats  # of the decisions to share, where it is defined
    serving: Serving | None = None  # if the workload has inference
    ran_out: Counter[Standing] = field(default_factory=Counter)  # runs that failed for memory

    @property
    def gpu_hours(self) -> float:
        return float(self.in_use[:-1] @ np.diff(self.times_s)) / 3600

    @property
    def peak_gpus(self) -> int:
        return int(self.in_use.max())

    @property
    def late_pct(self) -> float:
        return 100 * float(self.late.mean())
