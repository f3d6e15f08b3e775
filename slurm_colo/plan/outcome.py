"""What became of a workload under one policy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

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
    peak_gpus: int
    placed: Ints  # the GPUs of all the jobs, one job after another
    # For each job:
    widths: Ints
    arrival_s: Floats
    start_s: Floats  # of its last run
    wait_s: Floats  # all its time in the queue
    slowdown: Floats  # submit to end, over its time alone
    late: Mask
    slowed: Mask  # its last run took longer than it accepts, by more than a step
    shared: Mask
    failed: Mask
    restarted: Mask
    swapped: Mask  # out, at any time
    redone_gpu_hours: float
    correlations: Floats  # of the decisions to share, where it is defined
    serving: Serving | None = None  # if the workload has inference
    ran_out: Counter[Standing] = field(default_factory=Counter)  # runs that failed for memory

    @property
    def gpu_hours(self) -> float:
        return float(self.in_use[:-1] @ np.diff(self.times_s)) / 3600

    @property
    def gpus(self) -> list[list[int]]:
        placed = iter(self.placed.tolist())
        return [list(islice(placed, width)) for width in self.widths.tolist()]

    @property
    def late_pct(self) -> float:
        return 100 * float(self.late.mean())


_JOINED = (
    *("widths", "arrival_s", "start_s", "wait_s", "slowdown", "late", "slowed", "shared"),
    *("failed", "restarted", "swapped", "correlations"),
)


def together(outcomes: Sequence[Outcome]) -> Outcome:
    """Of clusters that stand side by side. Each must have the GPUs for its own peak."""
    if len(outcomes) == 1:
        return outcomes[0]
    times_s = np.unique(np.concatenate([each.times_s for each in outcomes]))
    in_use = (
        np.append(0, each.in_use)[np.searchsorted(each.times_s, times_s, side="right")]
        for each in outcomes
    )
    firsts = np.cumsum([0, *(each.placed.max() + 1 for each in outcomes)])
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in outcomes]) for name in _JOINED
    }
    return replace(
        outcomes[0],
        times_s=times_s,
        in_use=np.sum(list(in_use), axis=0),
        peak_gpus=sum(each.peak_gpus for each in outcomes),
        placed=np.concatenate([each.placed + firsts[at] for at, each in enumerate(outcomes)]),
        redone_gpu_hours=sum(each.redone_gpu_hours for each in outcomes),
        ran_out=sum((each.ran_out for each in outcomes), Counter[Standing]()),
        **joined,
    )
