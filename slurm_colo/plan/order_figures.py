"""How fairly each order treated the users, judged afterwards from the jobs' true lengths."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from slurm_colo.placement.arrays import Floats
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.workload import Workload


@dataclass(frozen=True, slots=True)
class Orders:
    policy: str
    outcomes: dict[str, Outcome]  # by order

    def figures(self, workload: Workload, gpus: int) -> dict[str, dict[str, Any]]:
        figures = {}
        for name, outcome in self.outcomes.items():
            values = list(rhos(workload, outcome, gpus).values())
            hours = float(outcome.times_s[-1] - outcome.times_s[0]) / 3600
            figures[name] = {
                "policy": self.policy,
                "worst_rho": max(values),
                "median_rho": float(np.median(values)),
                "gpu_use_pct": 100 * outcome.gpu_hours / (gpus * hours),
                "gpu_hours": outcome.gpu_hours,
                "mean_wait_s": float(outcome.wait_s.mean()),
            }
        return figures


def rhos(workload: Workload, outcome: Outcome, gpus: int) -> dict[str, float]:
    """By user, their jobs' time from submit to end, over the same on a private 1/N of the GPUs."""
    arrival_s = outcome.arrival_s
    alone_s = np.array([job.trace.load.size * workload.step_s for job in workload.jobs])
    widths = np.array([job.request.gpus for job in workload.jobs])
    numbers = defaultdict(list)
    for number, job in enumerate(workload.jobs):
        numbers[job.request.user].append(number)

    # N counts the users who would have a job if none waited, so that it is the same in any order.
    edges_s = np.unique([arrival_s, arrival_s + alone_s])
    present = {
        user: np.searchsorted(np.sort(arrival_s[own]), edges_s[:-1], side="right")
        > np.searchsorted(np.sort(arrival_s[own] + alone_s[own]), edges_s[:-1], side="right")
        for user, own in numbers.items()
    }
    crowd = np.sum(list(present.values()), axis=0)
    result = {}
    for user, own in numbers.items():
        share_gpus = gpus / np.average(crowd, weights=np.diff(edges_s) * present[user])
        private_s = _private_s(
            arrival_s[own], alone_s[own], alone_s[own] * widths[own] / share_gpus
        )
        result[user] = float(outcome.slowdown[own] @ alone_s[own]) / private_s
    return result


def _private_s(arrival_s: Floats, alone_s: Floats, service_s: Floats) -> float:
    """The share works through the jobs in turn, but no job ends sooner than it would alone."""
    served_s = service_s.cumsum()
    done_s = served_s + np.maximum.accumulate(arrival_s - (served_s - service_s))
    return float(np.maximum(done_s - arrival_s, alone_s).sum())
