"""Who gives way when a GPU's memory runs short, and whose fault it is when a job runs out.

Borrowers go first, and then jobs that are past their reservations. Among equals the youngest goes,
since it loses the least work.
"""

from collections.abc import Iterator, Sequence

from slurm_colo.guard.actions import Action, Cancel, Evict, Notify, Starved
from slurm_colo.guard.snapshot import GpuView, JobView
from slurm_colo.model import Cause, format_size

_HEADROOM = 0.05  # of a lender's memory: it should find room for its next allocation
_NOISE_MIB = 512  # a CUDA context, which limits do not count
_ROUNDING_MIB = 64  # the driver allocates in large pages, and keeps some for itself
_OWNER_NEEDS_IT = "the owner of the GPU memory that it borrowed needs it"
_NEIGHBOUR_NEEDS_IT = "a job that cannot be restarted needs more of its GPU's memory"


def excess_mib(job: JobView) -> float:
    return max(job.memory_mib - job.reserved_mib, 0)


def outgrown_text(job: JobView) -> str:
    whose = "of its --colo-mem" if job.declared else "reserved for it"
    used, reserved = format_size(job.memory_mib), format_size(job.reserved_mib)
    return f"this job uses {used} of GPU memory, more than the {reserved} {whose}"


def keep_promises(gpu: GpuView) -> Iterator[Action]:
    """Make room ahead of need, since no eviction is as quick as an allocation."""
    staying = _youngest_first([_fixed(job) for job in gpu.jobs if not job.phase.departs])
    if len(staying) < 2:
        return
    owed_mib = sum(map(_needs_mib, staying))
    short_mib = owed_mib - gpu.total_mib
    for job in [job for job in staying if job.borrows and _needs_mib(job) and job.evictable]:
        if short_mib > 0 and not all(each.borrows for each in staying):
            yield Evict(job.job_id, Cause.MEMORY, _OWNER_NEEDS_IT)
            staying.remove(job)
            short_mib -= _needs_mib(job)
    within = [job for job in staying if not (job.borrows or _outgrown(job))]
    if within:
        taken_mib = sum(job.memory_mib for job in staying if job not in within)
        short_mib = taken_mib + sum(map(_promised_mib, within)) - gpu.total_mib
        yield from _restore_reservations(staying, short_mib - _NOISE_MIB)


def make_room(gpu: GpuView, job_id: int, wanted_mib: float, free_mib: float) -> list[Action] | None:
    """For an allocation that waits in the preload. None if no room will come, so it should fail."""
    asker = next((job for job in gpu.jobs if job.job_id == job_id), None)
    if not asker or asker.borrows or asker.phase.departs:
        return None
    others = _youngest_first([job for job in gpu.jobs if job is not asker])
    freed_mib = sum(job.memory_mib for job in others if job.phase.departs)
    short_mib = wanted_mib + _ROUNDING_MIB - free_mib - freed_mib
    if short_mib <= 0:
        return [] if freed_mib else None
    staying = [job for job in others if job.memory_mib and not job.phase.departs]
    entitled = asker.memory_mib + wanted_mib <= asker.reserved_mib
    offenders = [job for job in staying if entitled and _outgrown(job) and not job.borrows]
    yielding = [job for job in staying if job.borrows and job.evictable]
    yielding += sorted(offenders, key=lambda job: not job.evictable)
    actions: list[Action] = []
    for job in yielding:
        if short_mib > 0:
            lent = Evict(job.job_id, Cause.MEMORY, _OWNER_NEEDS_IT)
            actions.append(lent if job.borrows else _give_way(job))
            short_mib -= job.memory_mib
    # A borrower that has withdrawn its consent stays, and the owner waits for it to end.
    stuck_mib = sum(job.memory_mib for job in staying if job.borrows and not job.evictable)
    return actions if short_mib <= stuck_mib * entitled else None


def ran_out(job: JobView, total_mib: float, others_mib: float) -> Iterator[Action]:
    """`others_mib`: the most that its neighbours have lately held."""
    left_mib = total_mib - others_mib
    if job.declared and left_mib + _NOISE_MIB >= job.reserved_mib:
        yield Starved(job.job_id, int(job.reserved_mib), by_sharing=False)
        why = f"ran out of GPU memory under its --colo-mem ({format_size(job.reserved_mib)})"
        yield Notify(job.job_id, f"this job {why}; raise --colo-mem")
    elif job.borrows or others_mib:
        room_mib = min(left_mib, job.reserved_mib) if job.borrows else left_mib
        yield Starved(job.job_id, int(max(room_mib, job.memory_mib)), by_sharing=True)
        why = f"this job ran out of GPU memory while sharing (it had {format_size(room_mib)})"
        if job.evictable and job.retries:
            yield Evict(job.job_id, Cause.MEMORY, why, warn=False)
        else:
            remedy = "its neighbours were to blame" if job.declared else "its next run gets more"
            hint = "" if job.restartable else ". With --requeue it would have run again"
            yield Notify(job.job_id, f"{why}; {remedy}{hint}")


def _restore_reservations(staying: Sequence[JobView], short_mib: float) -> Iterator[Action]:
    offenders = [job for job in staying if _outgrown(job)]
    short_mib = min(short_mib, sum(map(excess_mib, offenders)))
    for job in sorted(offenders, key=lambda job: not job.evictable):
        if short_mib <= 0:
            return
        # If the size was our guess, a neighbour's time is a smaller loss than this job's result.
        movable = [e for e in staying if e.evictable and not (e.declared or _outgrown(e))]
        if not (job.declared or job.evictable) and sum(map(_promised_mib, movable)) >= short_mib:
            for each in movable:
                if short_mib > 0:
                    yield Evict(each.job_id, Cause.MEMORY, _NEIGHBOUR_NEEDS_IT)
                    short_mib -= _promised_mib(each)
        else:
            yield _give_way(job)
            short_mib -= job.memory_mib


def _give_way(job: JobView) -> Action:
    why = f"{outgrown_text(job)}, and the rest is reserved for another job"
    return Evict(job.job_id, Cause.MEMORY, why) if job.evictable else Cancel(job.job_id, why)


def _fixed(job: JobView) -> JobView:
    """Without the memory that swapping can take back."""
    if not (job.movable_mib or job.swapped_mib):
        return job
    residue_mib = job.memory_mib - job.movable_mib
    return job._replace(memory_mib=residue_mib, peak_mib=residue_mib, declared=False)


def _outgrown(job: JobView) -> bool:
    return excess_mib(job) > _NOISE_MIB


def _needs_mib(job: JobView) -> float:
    """A borrower between two programs holds nothing, but the next must not find the GPU full."""
    if job.borrows:
        return job.memory_mib or job.peak_mib or job.reserved_mib * job.declared
    return job.memory_mib * (1 + _HEADROOM) if _lends(job) else _promised_mib(job)


def _promised_mib(job: JobView) -> float:
    """What other owners must leave to it. One that can wait gets its room when it asks."""
    return job.memory_mib if _lends(job) else max(job.memory_mib, job.reserved_mib)


def _lends(job: JobView) -> bool:
    return job.waits or (job.restartable and job.retries and not job.declared)


def _youngest_first(jobs: Sequence[JobView]) -> list[JobView]:
    return sorted(jobs, key=lambda job: -job.began_s)
