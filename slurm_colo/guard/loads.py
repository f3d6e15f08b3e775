"""What each job of a saturated GPU would put on it alone.

The preload measures that. Otherwise it is estimated from the share of the GPU that the job gets,
and now and then checked by a probe, in which the other jobs are held.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_colo.guard.actions import Probe
from slurm_colo.guard.snapshot import JobView
from slurm_colo.model import SATURATED_PCT

OVERUSE = 0.15  # of a GPU, above the load that a job was placed for
WINDOW_S = 1.0  # how far back a utilization reading may reach

_MOST_OF_IT_PCT = 75
_FULL_PCT = 98  # below this the GPU has room, so no probe is worth its cost
_MOST_PROBED = 0.01  # of a job's time
_PROBE_GAP_S, _PROBE_LASTS_S = 60, 600


def own_load_pct(share_pct: float | None, gpu_pct: float | None, *, alone: bool) -> float | None:
    """What a job's history may learn. On a saturated GPU, a job may want more than it gets."""
    if share_pct is None or alone or share_pct >= _MOST_OF_IT_PCT:
        return share_pct
    return share_pct if gpu_pct is not None and gpu_pct < SATURATED_PCT else None


class _Probed(NamedTuple):
    load: float
    at_s: float


class LoadGauge:
    """Of one GPU."""

    def __init__(self) -> None:
        self._probed: dict[int, _Probed] = {}
        self._spent_s: dict[int, float] = {}  # held for probes
        self._since_s: dict[int, float] = {}  # on a shared GPU, to this guard's knowledge
        self._probe: Probe | None = None
        self._probe_s = -math.inf  # when the last one began

    def estimate(self, jobs: Sequence[JobView], now_s: float) -> dict[int, float]:
        """Call it with readings from a time in which nobody was held."""
        loads = {}
        for job in jobs:
            probed = self._probed.get(job.job_id)
            fresh = probed and now_s < probed.at_s + _PROBE_LASTS_S
            believed = probed.load if probed and fresh else job.placed_load
            if job.load is not None:
                believed = job.load
            elif job.share is not None:
                # Taking turns, each job gets what it wants, or at least an even part of that.
                most = min(job.share * len(jobs), job.processes)
                grown = job.share > believed + OVERUSE
                believed = most if grown else max(job.share, min(believed, most))
            loads[job.job_id] = believed
        return loads

    def go_on(
        self, jobs: Sequence[JobView], util_pct: float | None, now_s: float, passed_s: float
    ) -> Probe | None:
        """Call it at each step. Returns the probe that is under way, if it is not over."""
        self._since_s = {job.job_id: self._since_s.get(job.job_id, now_s) for job in jobs}
        self._spent_s = {job.job_id: self._spent_s.get(job.job_id, 0) for job in jobs}
        if not (probe := self._probe):
            return None
        for job_id in self._spent_s.keys() & probe.held:
            self._spent_s[job_id] += passed_s
        others = {job.job_id for job in jobs if job.holdable} - {probe.job_id}
        undisturbed = self._since_s.keys() == {probe.job_id, *probe.held} and others == {
            *probe.held
        }
        if undisturbed and now_s < self._probe_s + WINDOW_S:
            return probe
        self._probe = None
        if undisturbed and util_pct is not None:
            # A reading ends at 100%, where each of its processes may want that much.
            processes = next(job.processes for job in jobs if job.job_id == probe.job_id)
            load = processes if util_pct >= SATURATED_PCT else util_pct / 100
            self._probed = {each: self._probed[each] for each in self._probed.keys() & others}
            self._probed[probe.job_id] = _Probed(load, now_s)
        return None

    def begin(
        self, jobs: Sequence[JobView], util_pct: float, now_s: float, step_s: float
    ) -> Probe | None:
        """Probe the job that is least known, if all the others can afford it."""
        if util_pct < _FULL_PCT or now_s < self._probe_s + _PROBE_GAP_S:
            return None
        cost_s = WINDOW_S + step_s
        short = {
            job.job_id
            for job in jobs
            if not job.holdable
            or self._spent_s[job.job_id] + cost_s
            > _MOST_PROBED * (now_s - self._since_s[job.job_id])
        }
        unknown = [job.job_id for job in jobs if job.load is None and short <= {job.job_id}]
        if not unknown:
            return None
        never = _Probed(0, -math.inf)
        chosen = min(unknown, key=lambda job_id: self._probed.get(job_id, never).at_s)
        self._probe = Probe(chosen, tuple(job.job_id for job in jobs if job.job_id != chosen))
        self._probe_s = now_s
        return self._probe
