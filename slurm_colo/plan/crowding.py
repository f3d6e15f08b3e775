"""One step on the GPUs that their jobs have outgrown. Arrays have a row for each job on each."""

from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from slurm_colo.guard.giving_way import Occupant, duties, short_of_memory, too_slow
from slurm_colo.guard.making_room import Holding, must_leave
from slurm_colo.placement.arrays import Floats, Ints, Mask

Describe = Callable[[int], Occupant]

_NEARLY_FULL = 0.9


def for_memory(
    gpu: Ints,
    memory_mib: Floats,
    growth_mib: Floats,
    size_mib: int,
    occupant: Describe,
    gone: Container[int],
    reserved_mib: Callable[[int], float] | None = None,
) -> dict[int, bool]:
    """The jobs that must leave: True for one that ran out of memory, False for one evicted.

    Whoever allocates on a full GPU fails, since no eviction is as quick as an allocation. With
    the preload, for which each job's `reserved_mib` is given, an owner waits if anybody must leave.
    """
    losers: dict[int, bool] = {}
    for rows in _shared(gpu, np.bincount(gpu, memory_mib)[gpu] > _NEARLY_FULL * size_mib):
        present = [occupant(row) for row in sorted(rows, key=growth_mib.__getitem__)]
        present = [each for each in present if not (each.job_id in gone or each.job_id in losers)]
        while (short_mib := sum(each.memory_mib for each in present) - size_mib) > 0:
            leaving = _for_owner(present, short_mib, reserved_mib) if reserved_mib else []
            losers |= dict.fromkeys(leaving, False) or {present[-1].job_id: True}
            present = [each for each in present if each.job_id not in losers]
        losers |= dict.fromkeys(short_of_memory(present, size_mib), False)
    return losers


def _for_owner(
    present: Sequence[Occupant], short_mib: float, reserved_mib: Callable[[int], float]
) -> list[int]:
    """The last of them is the one that allocates."""
    *others, asker = (
        Holding(
            each.job_id,
            each.began_s,
            each.memory_mib,
            None if each.borrows else reserved_mib(each.job_id),
            each.evictable,
        )
        for each in present
    )
    return must_leave(asker, others, short_mib)


def for_load(
    gpu: Ints, total: Floats, patience_s: float, occupant: Describe
) -> tuple[Floats | None, list[int]]:
    """The share of the step that each row may run, if any is held, and the jobs to evict."""
    duty, evicted = None, []
    for rows in _shared(gpu, total > 1):
        present = [occupant(row) for row in rows]
        if held := duties(present):
            duty = np.ones(gpu.size) if duty is None else duty
            duty[rows] = [held.get(each.job_id, 1) for each in present]
        if (job_id := too_slow(present, patience_s)) is not None:
            evicted.append(job_id)
    return duty, evicted


def _shared(gpu: Ints, wanted: Mask) -> Iterator[list[int]]:
    by_gpu: dict[int, list[int]] = {}
    for row, each in zip(wanted.nonzero()[0].tolist(), gpu[wanted].tolist(), strict=True):
        by_gpu.setdefault(each, []).append(row)
    return (rows for rows in by_gpu.values() if len(rows) > 1)
