"""Short jobs that arrive behind long ones, with and without leases."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from colo_bench.campus import with_leases
from colo_bench.placement import GPU_MEM_MIB, Row
from slurm_colo.config import FairnessSettings, PlacementSettings
from slurm_colo.model import Options
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.order_figures import rhos
from slurm_colo.plan.workload import Job, Program, Request, Trace, Workload

_GPUS, _USERS, _STEP_S, _SPAN_S = 16, 8, 60, 3 * 86400
_KINDS = {"long": (8 * 3600, 24 * 3600, 0.85), "short": (600, 2400, 0.15)}  # lengths, and load
_SEEDS = range(1, 7)


def leases(_: Workload) -> Iterator[Row]:
    """Means over six seeds. No job is light enough to share, so only the order counts."""
    for name, order, share, limits in [
        ("priority order", FairnessSettings(), 0, True),
        ("finish-time-fair order", FairnessSettings("finish-time-fair"), 0, True),
        ("leases", FairnessSettings(), 1, True),
        ("leases, no time limits", FairnessSettings(), 1, False),
    ]:
        cluster, scores = Cluster(GPU_MEM_MIB, _GPUS, node_gpus=4, fairness=order), []
        for seed in _SEEDS:
            workload = with_leases(short_behind_long(seed, limits=limits), share)
            outcome = replay(workload, PlacementSettings(), cluster)
            worst = max(rhos(workload, outcome, _GPUS).values())
            scores.append(
                (
                    worst,
                    100 * outcome.redone_gpu_hours / workload.gpu_hours_alone,
                    outcome.wait_s.mean() / 3600,
                )
            )
        means = np.mean(scores, axis=0).tolist()
        yield {"case": name, **dict(zip(("worst_rho", "redone_pct", "wait_h"), means, strict=True))}


def short_behind_long(seed: int, *, limits: bool) -> Workload:
    """Long jobs fill the cluster at first. A time limit is 1 to 3 times the job's length."""
    rng, jobs = np.random.default_rng(seed), []
    for kind, (least_s, most_s, load) in _KINDS.items():
        count = round(load * _GPUS * _SPAN_S / ((least_s + most_s) / 2))
        arrivals_s = rng.uniform(0, _SPAN_S, count)
        arrivals_s[: _GPUS * (kind == "long")] = 0
        for number, submit_s in enumerate(arrivals_s.tolist()):
            length_s, user = rng.uniform(least_s, most_s), f"{kind}{rng.integers(_USERS)}"
            limit_min = math.ceil(length_s * rng.uniform(1, 3) / 60)
            options = Options(mem_mib=60 * 1024)
            request = Request(f"{kind}{number}", Program(user), submit_s, 1, options, user)
            request = replace(request, time_limit_min=limit_min if limits else None)
            jobs.append(Job(request, Trace(np.full(round(length_s / _STEP_S), 0.95))))
    return Workload(_STEP_S, sorted(jobs, key=lambda job: job.request.submit_s), [])
