"""Which replays a plan needs, and the plan that their outcomes make."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Final

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.order_figures import Orders
from slurm_colo.plan.outcome import together
from slurm_colo.plan.parts import Part
from slurm_colo.plan.plan import Plan
from slurm_colo.plan.replays import Progress, Task, replay_all
from slurm_colo.plan.sizing import size

_LIGHTER = "with usual means"
_FAIR: Final = "finish-time-fair"


def study(
    parts: Sequence[Part],
    cluster: Cluster,
    site: Settings,
    policies: Sequence[str],
    progress: Progress,
) -> Plan:
    """Each part is replayed on `cluster`, but with its own size of GPU."""
    if cluster.gpus and len(parts) > 1:
        raise ColoError(
            f"--gpus counts GPUs of one model, and the jobs ran on {len(parts)}: "
            f"{', '.join(part.title for part in parts)}; choose one with --gpu-model"
        )
    lead = site.placement.policy if site.placement.policy in policies else policies[-1]
    shares = lead != "exclusive"
    ranged = shares and any(job.trace.is_peak for part in parts for job in part.workload.jobs)
    tasks: dict[tuple[Hashable, int], Task] = {}
    for number, part in enumerate(parts):
        sized = dataclasses.replace(cluster, gpu_mem_mib=part.gpu_mem_mib)
        for policy in [*["exclusive"] * bool(cluster.gpus and shares), *policies]:
            tasks[policy, number] = Task(
                part.workload, replace(site.placement, policy=policy), sized
            )
        task = tasks[lead, number]
        if ranged:
            tasks[_LIGHTER, number] = task._replace(workload=part.workload.with_usual_means())
        if cluster.gpus:
            fair = dataclasses.replace(sized, fairness=replace(site.fairness, order=_FAIR))
            tasks[_FAIR, number] = task._replace(cluster=fair)
    outcomes = replay_all(list(tasks.values()), progress)
    found = {key: outcome for key, outcome in zip(tasks, outcomes, strict=True) if outcome}
    by_part = [{name: found[name, number] for name in policies} for number in range(len(parts))]
    plan = Plan(parts, cluster, by_part, lead)
    if ranged:
        plan.lighter = together([found[_LIGHTER, number] for number in range(len(parts))])
    if cluster.gpus:
        plan.orders = Orders(lead, {"priority": found[lead, 0], _FAIR: found[_FAIR, 0]})
        if shares:
            plan.sizing = size(tasks[lead, 0], found["exclusive", 0], found[lead, 0], progress)
    return plan
