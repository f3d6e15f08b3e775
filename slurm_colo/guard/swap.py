"""Whose memory lies in the host's when a GPU cannot hold all its jobs.

A job that is swapped out waits at its gate, so only as much is moved as another job lacks. One that
can have nearly all its memory on the GPU runs with the rest on the host, since that beats waiting
for a neighbour's end. Jobs get their GPUs in one order for the whole node, so none can wait for
another in a circle.
"""

from collections import defaultdict
from collections.abc import Iterator

from slurm_colo.guard.actions import Action, Evict, Spill, SwapIn, SwapOut
from slurm_colo.guard.memory import make_room
from slurm_colo.guard.snapshot import GpuView, JobView, NodeSnapshot, Phase
from slurm_colo.model import MOSTLY_IDLE, Cause

PATIENCE_S = 60.0  # then an owner for which no room has come runs from the host's memory
SURE_S = 5.0  # NVML lags behind a free, so for a moment any job's residue can look large
RESIDUE_SHARE = 0.05  # of a GPU. NCCL's buffers and the like take less, in a job that swaps well

_LEAST_RESIDUE_MIB, _CONTEXT_MIB = 1024, 512


_HOST_SPEED = 0.02  # about a PCIe link's rate over that of a GPU's own memory
_SPILL = 1 / 16  # of a job's memory; with so much on the host its kernels take four times as long
_MARGIN_MIB = 256  # the driver allocates in large pages, and keeps some for itself
_STAY = 20  # times its move's duration, before a job that has come back must make room again
_LONG_WAIT_S = 1800
_LEEWAY_S = 30  # that a job may lose to others' bursts before it has earned any
_TURNS_AFTER_S, _TURN_S = 600, 50  # a turn ends before the others' patience does
_SPARED = 0.75  # of the slowdown that a job accepts; its neighbours' load needs the rest
_BURST, _TURN, _OWNER, _BORROWER, _OUTSIZED = range(5)


def arrange(snapshot: NodeSnapshot) -> Iterator[Action]:
    places: dict[int, list[tuple[_Room, JobView]]] = defaultdict(list)
    for gpu in snapshot.gpus:
        room = _Room(gpu, snapshot.swap_mib)
        for job in gpu.jobs:
            places[job.job_id].append((room, job))
    ranks = _ranks(snapshot)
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


def can_get(snapshot: NodeSnapshot, gpu: GpuView, job: JobView, wanted_mib: float) -> bool:
    """Whether room for an allocation can be made by swapping, now or once other jobs have ended."""
    others = [each for each in gpu.jobs if each.job_id != job.job_id]
    if job.size_mib + wanted_mib > gpu.total_mib - gpu.stray_mib:
        return False  # it would not fit without --colo either
    short_mib = job.swapped_mib + wanted_mib + _MARGIN_MIB - gpu.free_mib
    if short_mib <= 0 and not any(each.swap and each.swap.moving for each in others):
        return bool(job.swapped_mib)  # otherwise the GPU is not full, so a limit has refused it
    return job.job_id != max(_deadlocked(snapshot), key=_ranks(snapshot).__getitem__, default=None)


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


def may_run(swapped_mib: float, size_mib: float) -> bool:
    """Whether so little of a job is on the host that it need not wait.

    The size includes what it is asking for. Whole chunks move, so a large job may be one over.
    """
    return swapped_mib <= _SPILL * size_mib + _MARGIN_MIB * (size_mib > _MARGIN_MIB / _SPILL)


def kernel_slowdown(share_on_host: float) -> float:
    """An assumption: kernels are bound by memory, and read all of it alike."""
    return 1 + share_on_host * (1 / _HOST_SPEED - 1)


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
        if lacking_mib := max(short_mib - sum(each.movable_mib for each in yielding), 0):
            yield from self._evict_for(job, lacking_mib)
        over_mib = min(lacking_mib, _most_spilled_mib(job))
        # To a borrower that cannot wait, any room may be what keeps it from failing.
        if lacking_mib > over_mib and not (yielding and job.borrows and not job.waits):
            # Half of what it needs is of no use, but a borrower must not take what an owner awaits.
            self._free_mib -= need_mib * (not job.borrows)
            return
        self._free_mib -= need_mib - over_mib
        back_mib -= over_mib  # below 0, more of it must go to the host
        if self._moving:
            return
        has_host = self._host_mib >= min(short_mib, _MARGIN_MIB)
        move: SwapOut | SwapIn | Spill
        if short_mib > 0 and yielding and has_host:
            idle_first = max(yielding, key=lambda e: (_idle_s(e), ranks[e.job_id]))
            mib = min(short_mib, idle_first.movable_mib, self._host_mib)
            move = SwapOut(idle_first.job_id, self.gpu.uuid, mib, idle=_idle_s(idle_first) > 0)
        elif back_mib > _MARGIN_MIB * bool(over_mib) and free_mib >= min(back_mib, _MARGIN_MIB):
            move = SwapIn(job.job_id, self.gpu.uuid, min(back_mib, free_mib))
        elif self._coming_mib or not (0 < -back_mib <= self._host_mib and _to_come_mib(job)):
            return
        elif -back_mib <= job.movable_mib:
            move = SwapOut(job.job_id, self.gpu.uuid, -back_mib, idle=False)
        else:
            move = Spill(job.job_id, self.gpu.uuid, -back_mib)
        self._moving = True
        yield move

    def _evict_for(self, job: JobView, lacking_mib: float) -> Iterator[Action]:
        """Borrowers whose memory has proved not to move, if they have agreed to it."""
        stuck = [e for e in self.gpu.jobs if e.borrows and e.evictable and _sticks(e, self.gpu)]
        due = job.swap and job.swap.waiting_s >= SURE_S and not job.borrows
        if due and sum(map(_residue_mib, stuck)) >= lacking_mib:
            why = "the owner of the GPU memory that it borrowed needs it, and it cannot be swapped"
            yield Evict(max(stuck, key=lambda each: each.began_s).job_id, Cause.MEMORY, why)


def _most_spilled_mib(job: JobView) -> float:
    swap = job.swap
    return _SPILL * (job.size_mib + swap.wanted_mib) if swap and swap.spills else 0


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


def _outsized(job: JobView, gpu: GpuView, swap_mib: float) -> bool:
    """No swapping makes room for its allocation, so another job must end first."""
    if not (job.swap and job.swap.wanted_mib):
        return False
    others = [each for each in gpu.jobs if not (each.job_id == job.job_id or each.phase.departs)]
    room_mib = gpu.total_mib - gpu.stray_mib - job.size_mib - job.swap.wanted_mib - _MARGIN_MIB
    residues_mib = sum(each.memory_mib - each.movable_mib for each in others)
    beyond_mib = sum(each.size_mib for each in others) - room_mib
    return residues_mib > room_mib + _most_spilled_mib(job) or beyond_mib > swap_mib


def _deadlocked(snapshot: NodeSnapshot) -> set[int]:
    """The jobs that wait only for each other's end."""
    waits = [
        (job.job_id, {each.job_id for each in gpu.jobs if each.size_mib and each is not job})
        for gpu in snapshot.gpus
        for job in gpu.jobs
        if not job.phase.departs and _outsized(job, gpu, snapshot.swap_mib)
    ]
    stuck = {job_id for job_id, _ in waits}
    while stuck != (still := {job_id for job_id, others in waits if others <= stuck} & stuck):
        stuck = still
    return stuck


def _ranks(snapshot: NodeSnapshot) -> dict[int, tuple[int, float]]:
    """A job of several GPUs has the worst of its ranks."""
    ranks: dict[int, tuple[int, float]] = {}
    for gpu in snapshot.gpus:
        for job in gpu.jobs:
            rank = _rank(job, gpu, snapshot.swap_mib)
            ranks[job.job_id] = max(rank, ranks.get(job.job_id, rank))
    return ranks


def _rank(job: JobView, gpu: GpuView, swap_mib: float) -> tuple[int, float]:
    """The lowest goes first: a burst, a turn, then owners, then borrowers, each by age.

    A borrower's burst goes first only while the busy jobs there can afford to wait.
    """
    if _outsized(job, gpu, swap_mib):
        return _OUTSIZED + job.borrows, job.began_s  # of two such, a borrower must give up
    borrows = job.borrows or job.size_mib > job.reserved_mib + _MARGIN_MIB
    if job.swap and job.swap.bursty:
        busy = [e for e in gpu.jobs if not (e.borrows or e is job or (e.swap and e.swap.bursty))]
        if not borrows or all(e.lost_s < (e.slowdown - 1) * e.done_s + _LEEWAY_S for e in busy):
            return _BURST, job.began_s
    if _has_turn(job, gpu):
        return _TURN, job.began_s
    return _BORROWER if borrows else _OWNER, job.began_s


def _has_turn(job: JobView, gpu: GpuView) -> bool:
    """A job that has fallen far behind gets short turns, out of what the others can spare."""
    if job.lost_s < (job.slowdown - 1) * job.done_s + _TURNS_AFTER_S:
        return False
    others = [each for each in gpu.jobs if not (each is job or _idle_s(each) or each.phase.departs)]
    return all(
        each.lost_s < _SPARED * (each.slowdown - 1) * each.done_s
        and not (each.serves or (each.swap and each.swap.waiting_s >= _TURN_S))
        for each in others
    )
