"""Answering an allocation that found its GPU full."""

from collections.abc import Callable

from slurm_colo.guard.making_room import Holding, may_leave, must_leave
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.sessions.registry import Shortage

_ROUNDING_MIB = 64  # the driver allocates in large pages, and keeps some for itself
_WHY = "a job that had reserved the GPU memory that it used was waiting for it"


def make_room(
    roster: Jobs, sampler: Sampler, evict: Callable[[int, str], None], shortage: Shortage
) -> bool:
    """Evicts whoever must leave, and returns whether the allocation should wait.

    The job's word says only how much it wants. Whether the GPU is full is for NVML to say.
    """
    job, reading = roster.jobs.get(shortage.job_id), sampler.readings.get(shortage.gpu_uuid)
    if not job or job.borrows or job.leaving or not reading or reading.memory_mib is None:
        return False
    mates = [e for e in roster.jobs.values() if shortage.gpu_uuid in e.uuids and e is not job]
    leaving_mib = sum(each.memory_mib or 0 for each in mates if each.leaving or each.ending)
    staying = [_holding(each) for each in mates if not (each.leaving or each.ending)]
    asker = _holding(job, shortage.wanted_mib)
    if sampler.read_s < shortage.since_s:  # the reading is from before the GPU was full
        return bool(leaving_mib or may_leave(asker, staying))
    short_mib = shortage.wanted_mib + _ROUNDING_MIB - (job.gpu.total_mib - reading.memory_mib)
    if short_mib <= leaving_mib:
        return leaving_mib > 0
    for raw_id in (chosen := must_leave(asker, staying, short_mib - leaving_mib)):
        evict(raw_id, _WHY)
    return bool(chosen)


def _holding(job: NodeJob, wanted_mib: int = 0) -> Holding:
    return Holding(
        job.raw_id,
        job.record.began_s,
        (job.memory_mib or 0) + wanted_mib,
        None if job.borrows else job.reserved_mib or job.gpu.total_mib,
        evictable=job.evictable and not job.serves,
    )
