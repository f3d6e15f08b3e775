"""Finish-time fairness, after Themis (Mahajan et al., NSDI 2020). Pure: no I/O and no clock.

A user's rho is the time that their present jobs will take here, over the time that they would take
on a private 1/N of the GPUs, N being the number of users with jobs.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.config.fairness import FairnessSettings

User = TypeVar("User", bound=Hashable)
Bid = Mapping[int, float]  # by number of GPUs, the log of what they divide the bidder's rho by

LOOKAHEAD = 32  # the jobs that are ordered by auction; those behind them get their turn later

_USUAL_S, _LONGEST_S = 3600.0, 86400.0
_TRICKLE_GPUS = 1e-3  # stands for none, with which rho would be infinite and no bid could be told
_LARGEST_LOT = 16
_LEAST_KEPT = 1 / math.e  # which the auction guarantees for goods that can be divided


class Contender(Struct, frozen=True, eq=False):
    """A user with waiting jobs."""

    widths: Sequence[int]  # the GPUs that each of the next jobs needs, in their order
    waited_s: float  # by the first of them
    longest_s: float
    work_s: float  # GPU-seconds still to come, of the running jobs too
    held: int  # GPUs, added up over the running jobs

    def rho(self, share_gpus: float, more_gpus: int = 0) -> float:
        shared_s = self.waited_s + self.work_s / (self.held + more_gpus or _TRICKLE_GPUS)
        return shared_s / max(self.longest_s, self.work_s / share_gpus)

    def bid(self, share_gpus: float, lot: int) -> Bid:
        now, bid = self.rho(share_gpus), {}
        for count in accumulate(self.widths):
            if count > lot:
                break
            bid[count] = math.log(now / self.rho(share_gpus, count))
        return bid


def expected_s(time_limit_min: int | None) -> float:
    """A limit of weeks says little about the next hours, and would drown the user's other jobs."""
    return min(60.0 * time_limit_min, _LONGEST_S) if time_limit_min else _USUAL_S


def proportionally_fair(bids: Sequence[Bid], lot: int) -> tuple[float, list[int]]:
    """The division with the least product of rhos: its gain, and each bidder's GPUs."""
    best: list[tuple[float, tuple[tuple[int, int], ...]]] = [(0.0, ())] * (lot + 1)
    for bidder, bid in enumerate(bids):
        before = best.copy()
        for count, gain in bid.items():
            for total in range(count, lot + 1):
                rest, winners = before[total - count]
                if rest + gain > best[total][0]:  # so that a tie goes to the earlier bidder
                    best[total] = rest + gain, (*winners, (bidder, count))
    gain, winners = best[lot]
    counts = dict(winners)
    return gain, [counts.get(bidder, 0) for bidder in range(len(bids))]


def partial_allocation(bids: Sequence[Bid], lot: int) -> list[float]:
    """The GPUs that each bidder keeps: its fair part, scaled by what its bid costs the others."""
    gain, counts = proportionally_fair(bids, lot)
    kept = [0.0] * len(bids)
    for bidder, count in enumerate(counts):
        if count:
            without, _ = proportionally_fair([*bids[:bidder], *bids[bidder + 1 :]], lot)
            fraction = math.exp(min(gain - bids[bidder][count] - without, 0))
            kept[bidder] = count * max(fraction, _LEAST_KEPT)
    return kept


def turns(
    contenders: Mapping[User, Contender],
    share_gpus: float,
    free_gpus: int,
    settings: FairnessSettings,
) -> Iterator[User]:
    """Whose job goes next, once for each of their `widths`. `share_gpus` is 1/N of the cluster.

    The first round is for the GPUs that are free, and later ones for those that come free next.
    """
    left = {user: each for user, each in contenders.items() if each.widths}
    standing = {user: _standing(each, share_gpus) for user, each in left.items()}
    first, bid = True, cache(lambda each, lot: each.bid(share_gpus, lot))  # only winners change
    while left:
        ranked = sorted(left, key=standing.__getitem__, reverse=True)
        if first and left[ranked[0]].waited_s > settings.patience_s:
            winners = [0]  # or a large job could lose every auction to several small ones
        else:
            winners = _round([left[user] for user in ranked], bid, free_gpus, settings.f)
        first = False
        for user in (ranked[place] for place in winners):
            yield user
            each = left[user]
            free_gpus -= each.widths[0]
            left[user] = replace(each, widths=each.widths[1:], held=each.held + each.widths[0])
            standing[user] = _standing(left[user], share_gpus)
            if not left[user].widths:
                del left[user]


def _standing(contender: Contender, share_gpus: float) -> tuple[bool, float]:
    """Higher is worse off. With no GPU rho has no bound, and then the longer wait decides."""
    return (False, contender.rho(share_gpus)) if contender.held else (True, contender.waited_s)


def _round(
    ranked: Sequence[Contender], bid: Callable[[Contender, int], Bid], free_gpus: int, f: float
) -> list[int]:
    """The places in `ranked` of those who get a job in, once for each job."""
    lot = max(min(free_gpus, _LARGEST_LOT), ranked[0].widths[0])
    unserved = sum(not each.held for each in ranked[:lot])  # they tie for the worst rho
    bidders = ranked[: max(math.ceil(round((1 - f) * len(ranked), 9)), unserved, 1)]
    bids = [bid(bidder, lot) for bidder in bidders]
    shares: Sequence[float] = proportionally_fair(bids, lot)[1]
    # What a winner pays does not change its jobs if it has won only one.
    if any(count > each.widths[0] for count, each in zip(shares, bidders, strict=True)):
        shares = partial_allocation(bids, lot)
    winners = []
    for place, kept in enumerate(shares):
        widths = iter(ranked[place].widths)
        while kept > 1e-9:  # rounded up to whole jobs, since none is ever preempted
            width = next(widths)
            kept, lot = kept - width, lot - width
            winners.append(place)
    for place in range(len(bidders), len(ranked)):  # what the winners paid goes to the others
        if lot <= 0:
            break
        if ranked[place].widths[0] <= lot:
            lot -= ranked[place].widths[0]
            winners.append(place)
    return winners or [0]
