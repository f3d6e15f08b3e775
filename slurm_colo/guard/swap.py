"""Whose memory lies in the host's when a GPU cannot hold all its jobs.

A job that has any of its memory swapped out waits at its gate, so only as much is moved as another
job lacks. Jobs get their GPUs in one order for the whole node, so none can wait for another in a
circle.
"""

from collections import defaultdict
from collections.abc import Iterator

from slurm_colo.guard.actions import Action, Evict, SwapIn, SwapOut
from slurm_colo.guard.memory import make_room
from slurm_colo.guard.snapshot import GpuView, JobView, NodeSnapshot, Phase
from slurm_colo.model import Cause

MOSTLY_IDLE = 0.05  # the share of its life in which such a job uses the GPU
PATIENCE_S = 60.0  # then an owner for which no room has come runs from the host's memory
SURE_S = 5.0  # NVML lags behind a free, so for a moment any job's residue can look large
RESIDUE_SHARE = 0.05  # of a GPU. NCCL's buffers and the like take less, in a job that swaps well

_LEAST_RESIDUE_MIB, _CONTEXT_MIB = 1024, 512
_MARGIN_MIB = 256  # the driver allocates in large pages, and keeps some for itself
_STAY = 20  # times its move's duration, before a job that has come back must make room again
_LONG_WAIT_S = 1800
_LEEWAY_S = 30  # that a job may lose to others' bursts before it has earned any
_BURST, _OWNER, _BORROWER, _OUTSIZED = range(4)


def arrange(snapshot: NodeSnapshot) -> Iterator[Action]:
    places: dict[int, list[tuple[_Room, JobView]]] = defaultdict(list)
    for gpu in snapshot.gpus:
        room = _Room(gpu, snapshot.swap_mib)
        for job in gpu.jobs:
            places[job.job_id].append((room, job))
    ranks = {job_id: max(_rank(j, r.gpu) for r, j in each) for job_id, each in places.items()}
    for job_id in sorted(places, key=ranks.__getitem__):
        job = places[job_id][0][1]
        if job.phase.departs or job.phase is Phase.SUSPENDED:
            continue
        if job.swap and job.swap.waiting_s >= _LONG_WAIT_S and job.evictable:
            why = "it has waited for half an hour for its GPU's memory"
            yield Evict(job_id, Cause.MEMORY, why, warn=False)
            continue
        for room, here in places[job_id]:
            yield from room.provide(here, ranks)


def can_get(gpu: GpuView, job: JobView, wanted_mib: float, swap_mib: float) -> bool:
    """Whether room for an allocation can be made by swapping, now or once other jobs have ended."""
    others = [each for each in gpu.jobs if each.job_id != job.job_id]
    if job.size_mib + wanted_mib > gpu.total_mib - gpu.stray_mib:
        return False  # it would not fit without --colo either
    short_mib = job.swapped_mib + wanted_mib + _MARGIN_MIB - gpu.free_mib
    if short_mib <= 0 and not any(each.swap and each.swap.moving for each in others):
        return bool(job.swapped_mib)  # otherwise the GPU is not full, so a limit has refused it
    if any(each.phase.departs or not _waits(each) for each in others if each.memory_mib):
        return True
    if _outsized(job, gpu) and not all(_outsized(each, gpu) for each in others):
        return True  # it makes room for them, so they will end
    host_mib = swap_mib - sum(each.swapped_mib for each in gpu.jobs)
    stuck = min(host_mib, sum(each.movable_mib for each in others)) < short_mib
    return not (stuck and job is max(gpu.jobs, key=lambda each: _rank(each, gpu)))


def evictions(gpu: GpuView, job_id: int, wanted_mib: float) -> list[Action]:
    """Of jobs that cannot be swapped, for the part of an allocation that the others cannot give."""
    others = [job for job in gpu.jobs if job.job_id != job_id]
    yielding = [job for job in others if job.movable_mib or job.swapped_mib]
    free_mib = gpu.free_mib + sum(job.movable_mib for job in yielding)
    rest = gpu._replace(jobs=[job for job in gpu.jobs if job not in yielding])
    return make_room(rest, job_id, wanted_mib, free_mib) or []


def residue_limit_mib(gpu: GpuView, job: JobView) -> float | None:
    """What a borrower that cannot be requeued may allocate, of memory that it could not give back.

    It leaves room for all the owners at once, and for each older borrower in turn. There is no
    limit once one of them must wait for it to end, or each would wait for the other.
    """
    if not job.borrows or job.restartable or job.phase.departs:
        return None
    others = [each for each in gpu.jobs if not (each is job or each.phase.departs)]
    groups = [[each] for each in others if each.borrows and each.began_s < job.began_s]
    limits_mib = []
    for ahead in filter(None, [[each for each in others if not each.borrows], *groups]):
        left_mib = gpu.total_mib - gpu.stray_mib - _MARGIN_MIB
        left_mib -= sum(_residue_mib(each) for each in others if each not in ahead)
        unused_mib = left_mib - sum(each.size_mib + _to_come_mib(each) for each in ahead)
        if _residue_mib(job) > unused_mib and (any(map(_waits, ahead)) or _sticks(job, gpu)):
            return None
        unclaimed_mib = left_mib - sum(max(each.size_mib, each.reserved_mib) for each in ahead)
        room_mib = max(unclaimed_mib, min(unused_mib, RESIDUE_SHARE * gpu.total_mib))
        limits_mib.append(max(room_mib - _CONTEXT_MIB, _LEAST_RESIDUE_MIB))
    return min(limits_mib, default=None)


def rests(ran_s: float, active_s: float, after_s: float) -> bool:
    """Whether a job has been idle for most of its life."""
    return ran_s >= after_s and active_s < MOSTLY_IDLE * ran_s


class _Room:
    """One GPU's free memory, and its part of the host's, as jobs are served in their order."""

    def __init__(self, gpu: GpuView, swap_mib: float) -> None:
        self.gpu, self._free_mib = gpu, gpu.free_mib - _MARGIN_MIB * (len(gpu.jobs) > 1)
        self._host_mib = swap_mib - sum(job.swapped_mib for job in gpu.jobs)
        self._coming_mib = sum(job.memory_mib for job in gpu.jobs if job.phase.departs)
        self._moving = any(job.swap and job.swap.moving for job in gpu.jobs)  # one at a time

    def provide(self, job: JobView, ranks: dict[int, tuple[int, float]]) -> Iterator[Action]:
        back_mib = job.swapped_mib if _waits(job) else 0
        if not (need_mib := back_mib + _to_come_mib(job)):
            return
        free_mib, short_mib = self._free_mib, need_mib - self._free_mib - self._coming_mib
        yielding = [each for each in self.gpu.jobs if _yields(each, job, ranks)]
        lacking_mib = short_mib - sum(each.movable_mib for each in yielding)
        # To a borrower that cannot wait, any room may be what keeps it from failing.
        if lacking_mib > 0 and not (yielding and job.borrows and not job.waits):
            yield from self._evict_for(job, lacking_mib)
            # Half of what it needs is of no use, but a borrower must not take what an owner awaits.
            self._free_mib -= need_mib * (not job.borrows)
            return
        self._free_mib -= need_mib
        if self._moving:
            return
        if short_mib > 0 and self._host_mib >= min(short_mib, _MARGIN_MIB):
            idle_first = max(yielding, key=lambda e: (_idle_s(e), ranks[e.job_id]))
            mib = min(short_mib, idle_first.movable_mib, self._host_mib)
            self._moving = True
            yield SwapOut(idle_first.job_id, self.gpu.uuid, mib, idle=_idle_s(idle_first) > 0)
        elif back_mib and free_mib >= min(back_mib, _MARGIN_MIB):
            self._moving = True
            yield SwapIn(job.job_id, self.gpu.uuid, min(back_mib, free_mib))

    def _evict_for(self, job: JobView, lacking_mib: float) -> Iterator[Action]:
        """Borrowers whose memory has proved not to move, if they have agreed to it."""
        stuck = [e for e in self.gpu.jobs if e.borrows and e.evictable and _sticks(e, self.gpu)]
        due = job.swap and job.swap.waiting_s >= SURE_S and not job.borrows
        if due and sum(map(_residue_mib, stuck)) >= lacking_mib:
            why = "the owner of the GPU memory that it borrowed needs it, and it cannot be swapped"
            yield Evict(max(stuck, key=lambda each: each.began_s).job_id, Cause.MEMORY, why)


def _residue_mib(job: JobView) -> float:
    return job.memory_mib - job.movable_mib


def _sticks(job: JobView, gpu: GpuView) -> bool:
    return _residue_mib(job) > RESIDUE_SHARE * gpu.total_mib + _LEAST_RESIDUE_MIB


def _to_come_mib(job: JobView) -> float:
    """A job whose allocations cannot wait has its room kept free, unless it may be evicted."""
    if job.waits:
        return job.swap.wanted_mib if job.swap else 0
    return 0 if job.borrows and job.restartable else max(job.reserved_mib - job.memory_mib, 0)


def _waits(job: JobView) -> bool:
    return bool(job.swap and (job.swap.waiting_s or job.swap.wanted_mib))


def _idle_s(job: JobView) -> float:
    """0 until it has been idle for long enough to be swapped out for anybody."""
    swap = job.swap
    return swap.idle_s if swap and swap.idle_s >= swap.after_s and not _waits(job) else 0


def _yields(job: JobView, to: JobView, ranks: dict[int, tuple[int, float]]) -> bool:
    if not (job.swap and job.movable_mib) or job is to or job.phase is not Phase.RUNNING:
        return False
    if _idle_s(job):
        return True
    mine, theirs = ranks[job.job_id], ranks[to.job_id]
    settled = job.swap.back_s >= _STAY * job.swap.move_s or (job.borrows and not to.borrows)
    return mine > theirs and (settled or bool(job.swapped_mib)) and not job.slo


def _outsized(job: JobView, gpu: GpuView) -> bool:
    """Its allocation does not fit beside the others' residues, so one of them must end first."""
    if not (job.swap and job.swap.wanted_mib):
        return False
    others = [each for each in gpu.jobs if not (each.job_id == job.job_id or each.phase.departs)]
    fixed_mib = gpu.stray_mib + sum(each.memory_mib - each.movable_mib for each in others)
    return job.size_mib + job.swap.wanted_mib + _MARGIN_MIB > gpu.total_mib - fixed_mib


def _rank(job: JobView, gpu: GpuView) -> tuple[int, float]:
    """The lowest goes first: a burst, then owners, then borrowers, each by age.

    A borrower's burst goes first only while the busy jobs there can afford to wait.
    """
    if _outsized(job, gpu):
        return _OUTSIZED + job.borrows, job.began_s  # of two such, a borrower must give up
    borrows = job.borrows or job.size_mib > job.reserved_mib + _MARGIN_MIB
    if job.swap and job.swap.bursty:
        busy = [e for e in gpu.jobs if not (e.borrows or e is job or (e.swap and e.swap.bursty))]
        if not borrows or all(e.lost_s < (e.slowdown - 1) * e.done_s + _LEEWAY_S for e in busy):
            return _BURST, job.began_s
    return _BORROWER if borrows else _OWNER, job.began_s
