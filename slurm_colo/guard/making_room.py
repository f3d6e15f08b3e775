"""Who leaves a full GPU so that an allocation can succeed. The watcher and the replay both ask."""

from collections.abc import Sequence
from typing import NamedTuple


class Holding(NamedTuple):
    """A job's memory on the GPU."""

    job_id: int
    began_s: float
    memory_mib: float
    reserved_mib: float | None  # None for a borrower
    evictable: bool

    @property
    def outgrown(self) -> bool:
        return self.reserved_mib is not None and self.memory_mib > self.reserved_mib


def may_leave(asker: Holding, others: Sequence[Holding]) -> list[Holding]:
    """In order. `asker` counts what it is waiting for as held.

    Borrowers leave for any owner, the youngest first, since they lose the least work. An owner that
    has outgrown its reservation leaves only for one that has not.
    """
    if asker.reserved_mib is None:
        return []
    yielding = [
        each
        for each in others
        if each.evictable and (each.reserved_mib is None or (each.outgrown and not asker.outgrown))
    ]
    return sorted(yielding, key=lambda each: (each.reserved_mib is not None, -each.began_s))


def must_leave(asker: Holding, others: Sequence[Holding], short_mib: float) -> list[int]:
    """Nobody, if even all of them could not make the room."""
    leaving = []
    for each in may_leave(asker, others):
        if short_mib > 0 and each.memory_mib:
            leaving.append(each.job_id)
            short_mib -= each.memory_mib
    return leaving if short_mib <= 0 else []
