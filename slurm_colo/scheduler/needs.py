"""What a job's circumstances add to the demand that its options and history make."""

from dataclasses import replace
from functools import lru_cache

from slurm_colo.model import Options
from slurm_colo.placement import Demand
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import ALONE_AFTER

WHOLE_GPU = replace(Demand.of(Options()), lends=False, may_borrow=False)


def adapted(demand: Demand, job: Job, setbacks: int) -> Demand:
    """`setbacks`: how often sharing has had the job requeued."""
    return _adapted(demand, job.batch, job.requeue, "_" in job.job_id, setbacks)


@lru_cache(maxsize=256)
def _adapted(demand: Demand, batch: bool, requeue: bool, task: bool, setbacks: int) -> Demand:
    if setbacks >= ALONE_AFTER:
        return replace(WHOLE_GPU, note="sharing has set it back twice, so it runs alone")
    may_borrow = demand.may_borrow and batch and requeue and not setbacks
    demand = replace(
        demand,
        may_borrow=may_borrow,
        lends=demand.lends and (requeue or not batch),  # or it would fail if it needed the room
        is_array_task=task,
        # Only a batch job surely has no terminal, where a pause acts as Ctrl-Z. A setback may have
        # come from being paused too long.
        holdable=batch and not setbacks,
    )
    if setbacks:  # what was known or said of it has proved wrong
        demand = replace(demand, load=WHOLE_GPU.load, load_known=False)
    if setbacks and not demand.memory_declared:
        note = "sharing has set it back, so it starts on a GPU of its own"
        return replace(demand, memory_mib=None, note=note)
    return demand
