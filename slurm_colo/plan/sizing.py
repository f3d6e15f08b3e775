"""How few GPUs give the mean wait that a site has without sharing."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.workload import Workload


class Sizing(NamedTuple):
    policy: str
    gpus: int  # it grows by whole nodes, and is never more than the site has
    unshared_wait_s: float  # on the GPUs that the site has
    wait_s: float  # the same under the policy


def size(
    workload: Workload,
    cluster: Cluster,
    policy: str,
    unshared: Outcome,
    shared: Outcome,
    replay: Callable[[Cluster], Outcome],
) -> Sizing:
    """It bisects, taking it that a larger cluster never makes jobs wait longer."""
    assert cluster.gpus
    step, wait_s = cluster.node_gpus or 1, float(unshared.wait_s.mean())
    # With fewer, the work would go on past the end of the unshared replay.
    hours = float(unshared.times_s[-1] - unshared.times_s[0]) / 3600
    widest = max(job.request.gpus for job in workload.jobs)
    fewest = max(widest, workload.bound_gpu_hours(cluster.gpu_mem_mib) / hours)
    sizes = range(math.ceil(fewest / step) * step, cluster.gpus, step)

    def suffices(gpus: int) -> bool:
        return float(replay(replace(cluster, gpus=gpus)).wait_s.mean()) <= wait_s

    enough = [*sizes, cluster.gpus][bisect_left(sizes, True, key=suffices)]
    return Sizing(policy, enough, wait_s, float(shared.wait_s.mean()))
