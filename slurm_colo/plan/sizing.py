"""How few GPUs give the mean wait that a site has without sharing."""

import math
from dataclasses import replace
from typing import NamedTuple

from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.replays import Progress, Task, replay_all


class Sizing(NamedTuple):
    policy: str
    gpus: int  # it grows by whole nodes, and is never more than the site has
    unshared_wait_s: float  # on the GPUs that the site has
    wait_s: float  # the same under the policy


def size(task: Task, unshared: Outcome, shared: Outcome, progress: Progress) -> Sizing:
    """It tries two sizes at a time, and takes it that more GPUs never make jobs wait longer."""
    workload, cluster = task.workload, task.cluster
    assert cluster.gpus
    step, wait_s = cluster.node_gpus or 1, float(unshared.wait_s.mean())
    # With fewer, the work would go on past the end of the unshared replay.
    hours = float(unshared.times_s[-1] - unshared.times_s[0]) / 3600
    widest = max(job.request.gpus for job in workload.jobs)
    fewest = max(widest, workload.bound_gpu_hours(cluster.gpu_mem_mib) / hours)
    sizes, enough = range(math.ceil(fewest / step) * step, cluster.gpus, step), cluster.gpus
    while sizes:
        tried = sorted({sizes[len(sizes) // 3], sizes[2 * len(sizes) // 3]})
        tasks = [
            task._replace(cluster=replace(cluster, gpus=gpus), most_wait_s=wait_s) for gpus in tried
        ]
        results = list(zip(tried, replay_all(tasks, progress), strict=True))
        enough = min((gpus for gpus, outcome in results if outcome), default=enough)
        least = max((gpus + step for gpus, _ in results if gpus < enough), default=sizes.start)
        sizes = range(least, enough, step)
    return Sizing(task.settings.policy, enough, wait_s, float(shared.wait_s.mean()))
