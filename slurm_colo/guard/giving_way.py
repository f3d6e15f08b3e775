"""Who gives way on a GPU whose jobs have outgrown it. The watcher and the replay both ask.

Borrowers give way first, and then owners that use more than they were placed for.
"""

from collections.abc import Sequence
from typing import NamedTuple

from slurm_colo.model import SLOWDOWN_BESIDE_TRAINING

_HEADROOM = 0.05  # of the owners' memory: they should find room for their next allocation
_OVERUSE = 0.15  # of a GPU, above the load that a job was placed for
_SPENT = 0.7  # of the time that a job accepts to lose; from there on others are held for it
_LEAST_DUTY = 0.05
_FAIR, _OVERUSING, _BORROWING = range(3)


class Occupant(NamedTuple):
    job_id: int
    began_s: float
    borrows: bool
    evictable: bool  # it can be requeued
    memory_mib: float = 0.0
    load: float = 0.0  # what it would put on the GPU now if it were alone, 0 to 1
    placed_load: float = 1.0
    slowdown: float = 1.25  # that it accepts
    done_s: float = 0.0  # how long its work so far would have taken alone
    lost_s: float = 0.0  # how much longer it took

    @property
    def standing(self) -> int:
        if self.borrows:
            return _BORROWING
        return _OVERUSING if self.load > self.placed_load + _OVERUSE else _FAIR

    @property
    def allowed_s(self) -> float:
        return (self.slowdown - 1) * self.done_s


def share_of_slowdown(slowdown: float | None, nodes: int) -> float:
    """What one node may cost a job. A loss on any node stalls all, and none knows the others'."""
    return 1 + ((slowdown or SLOWDOWN_BESIDE_TRAINING) - 1) / nodes


def short_of_memory(occupants: Sequence[Occupant], total_mib: float) -> list[int]:
    """The borrowers to evict. The youngest go first, since they lose the least work."""
    owned_mib = sum(each.memory_mib for each in occupants if not each.borrows)
    lent = [each for each in occupants if each.borrows and each.memory_mib]
    over_mib = owned_mib * (1 + _HEADROOM) + sum(each.memory_mib for each in lent) - total_mib
    leaving = []
    for each in sorted(lent, key=lambda each: -each.began_s):
        if over_mib > 0 and owned_mib and each.evictable:
            leaving.append(each.job_id)
            over_mib -= each.memory_mib
    return leaving


def duties(occupants: Sequence[Occupant]) -> dict[int, float]:
    """For each job to hold back, the share of the time that it may run.

    Jobs slow each other by the sum of their loads, once that is over 1. Nobody is held for a
    burst while the others can still afford it.
    """
    total = sum(each.load for each in occupants)
    pressed = [e for e in occupants if e.load and e.lost_s >= _SPENT * e.allowed_s]
    if not (pressed := [each for each in pressed if total > each.slowdown]):
        return {}
    best = min(each.standing for each in pressed)
    yielding = [each for each in occupants if each.standing > best and each.load]
    theirs = sum(each.load for each in yielding)
    most = 1 + _SPENT * (min(e.slowdown for e in pressed if e.standing == best) - 1)
    if not yielding or total - theirs >= most:
        return dict.fromkeys((each.job_id for each in yielding), _LEAST_DUTY)
    # The others run at 1/total while these do, and must average 1/most.
    alone = 1 / max(total - theirs, 1)
    duty = max((alone - 1 / most) / (alone - 1 / total), _LEAST_DUTY)
    return dict.fromkeys((each.job_id for each in yielding), duty)


def too_slow(occupants: Sequence[Occupant], patience_s: float) -> int | None:
    """The job to evict, once the crowding has cost any job `patience_s` more than it accepts."""
    total = sum(each.load for each in occupants)
    if not any(e.lost_s > e.allowed_s + patience_s and total > e.slowdown for e in occupants):
        return None
    guilty = [e for e in occupants if e.evictable and e.standing > _FAIR and e.load > _OVERUSE]
    return max(guilty, key=lambda e: (e.standing, e.began_s)).job_id if guilty else None


class Serving(NamedTuple):
    """An inference job, with or without an SLO."""

    job_id: int
    began_s: float
    evictable: bool
    setbacks: int = 0
    missed_s: float = 0.0  # for how long its SLO has been missed among these neighbours
    meets_alone: bool | None = None  # None: it has not been seen without another server
    ever_on_time: bool = False  # any one of its requests


def server_to_move(servers: Sequence[Serving], patience_s: float) -> int | None:
    """Servers are never paused. So if one keeps another from its SLO, the latest to come leaves."""
    if len(servers) < 2:
        return None
    for victim in (each for each in servers if each.missed_s >= patience_s):
        # An SLO that is out of reach alone must move nobody. On a mere suspicion, a job moves once.
        suspected = victim.meets_alone is None and victim.ever_on_time
        first = min(servers, key=lambda each: (each.began_s, each.job_id))
        movable = [
            each
            for each in servers
            if each.evictable
            and each is not first
            and (victim.meets_alone or (suspected and not each.setbacks))
        ]
        if movable:
            return max(movable, key=lambda each: (each.began_s, each.job_id)).job_id
    return None
