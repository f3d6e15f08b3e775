"""Our policy with nothing declared, beside Slurm's shards with everything declared."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import cast, get_args

from msgspec.structs import replace as replace_option

from colo_bench.placement import GPU_MEM_MIB, Row
from slurm_colo.config import PlacementSettings
from slurm_colo.config.placement import PolicyName
from slurm_colo.plan.cluster import SHARDS, Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.outcome import Standing
from slurm_colo.plan.workload import Workload

_NODE_GPUS = 4
_LOAD = 1.05
_LEASE_S = 1800


def learned(workload: Workload) -> Iterator[Row]:
    """On a cluster that is always full."""
    return _compare(workload, None)


def queued(workload: Workload) -> Iterator[Row]:
    """On the whole nodes that the jobs would load to 105% without sharing."""
    return _compare(workload, _gpus_for(workload))


def swapped(workload: Workload) -> Iterator[Row]:
    """With each size of host memory on the full cluster, and with one on that which has a queue."""
    for gpus, swap_gib in (None, 40), (None, 80), (None, 160), (_gpus_for(workload), 80):
        cluster = replace(_cluster(gpus, requeue_pct=0), preload=True, swap_mib=swap_gib * 1024)
        yield {"swap_gib": swap_gib, "gpus": gpus or "any", **_score(workload, "joint", cluster)}


def _compare(workload: Workload, gpus: int | None) -> Iterator[Row]:
    for policy, requeue_pct in ("joint", 0), ("joint", 100), (SHARDS, 0):
        score = _score(workload, policy, _cluster(gpus, requeue_pct=requeue_pct))
        yield {"policy": policy, "requeue_pct": requeue_pct, "gpus": gpus or "any", **score}


def owners(workload: Workload) -> Iterator[Row]:
    """Runs that fail for memory on both of those clusters, without the preload and with it."""
    for gpus, preload in product((None, _gpus_for(workload)), (False, True)):
        outcome = replay(
            workload, PlacementSettings("joint"), replace(_cluster(gpus), preload=preload)
        )
        yield {
            "gpus": gpus or "any",
            "preload": "on" if preload else "off",
            **{f"{each}_runs": outcome.ran_out[each] for each in get_args(Standing)},
            "failed_pct": 100 * float(outcome.failed.mean()),
            "restarted_pct": 100 * float(outcome.restarted.mean()),
        }


def leased(workload: Workload) -> Iterator[Row]:
    """The same cluster, where half of the batch jobs have a lease, or all."""
    cluster = _cluster(_gpus_for(workload))
    for share in 0.5, 1:
        yield {"leased_pct": 100 * share} | _score(with_leases(workload, share), "joint", cluster)


def with_leases(workload: Workload, share: float) -> Workload:
    """About that share of the batch jobs, drawn by chance, get a lease of half an hour."""
    rng, jobs = random.Random(0), []
    for job in workload.jobs:
        if rng.random() < share and not job.request.interactive:
            options = replace_option(job.request.options, lease_s=_LEASE_S)
            job = replace(job, request=replace(job.request, options=options))
        jobs.append(job)
    return replace(workload, jobs=jobs)


def _gpus_for(workload: Workload) -> int:
    span_h = (workload.jobs[-1].request.submit_s - workload.jobs[0].request.submit_s) / 3600
    return _NODE_GPUS * max(round(workload.gpu_hours_alone / span_h / _LOAD / _NODE_GPUS), 1)


def _cluster(gpus: int | None, *, requeue_pct: float = 100) -> Cluster:
    return Cluster(
        GPU_MEM_MIB, gpus, node_gpus=_NODE_GPUS, memory="learned", requeue_pct=requeue_pct
    )


def _score(workload: Workload, policy: str, cluster: Cluster) -> Row:
    outcome = replay(workload, PlacementSettings(cast(PolicyName, policy)), cluster)
    return {
        "saved_pct": 100 * (1 - outcome.gpu_hours / workload.gpu_hours_alone),
        "wait_h": float(outcome.wait_s.mean()) / 3600,
        "slowed_pct": 100 * float(outcome.slowed.mean()),
        "failed_pct": 100 * float(outcome.failed.mean()),
        "restarted_pct": 100 * float(outcome.restarted.mean()),
        "redone_pct": 100 * outcome.redone_gpu_hours / workload.gpu_hours_alone,
    }
