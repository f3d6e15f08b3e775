"""Takes GPUs back from jobs whose lease has run out, after Themis (Mahajan et al., NSDI 2020).

A job's rho is the time that it will have taken, over the time that it takes alone. A holder gives
way only to a waiter whose rho is worse than its own would be after a restart and a wait. It also
gives way if it would fit beside other jobs, since then its own GPU is not needed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slurm_colo.config import FairnessSettings
from slurm_colo.placement.fairness import expected_s
from slurm_colo.scheduler.actions import Recall
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.pool import Pool, Seat
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.records import Gpu

_CLAIM_S = 900  # longer than any job may take to save its work
_TRIES = 32  # waiters in a cycle
_MOVES = "its lease has run out, and it fits beside other jobs while another waits for a GPU"
_YIELDS = "its lease has run out, and another job has waited longer for its length"


@dataclass(frozen=True, slots=True)
class Claim:
    """GPUs that are being emptied for a waiter."""

    gpus: Sequence[Gpu]
    holders: dict[Seat, str]  # each with why it leaves
    until_s: float


def rho(lost_s: float, time_limit_min: int | None, ran_s: float) -> float:
    """`lost_s`: its time in the queue. A job is at least as long as it has run."""
    return 1 + lost_s / max(expected_s(time_limit_min), ran_s)


class Leases:
    def __init__(self, settings: FairnessSettings, pool: Pool) -> None:
        self._restart_s, self._pool = settings.restart_s, pool
        self.claims: dict[str, Claim] = {}  # by the waiter's job id

    def begin(self, ready: Sequence[Waiter], now_s: float) -> None:
        if self.claims:
            waiting = {waiter.job.job_id for waiter in ready}
            self.claims = {
                job_id: claim
                for job_id, claim in self.claims.items()
                if job_id in waiting and now_s < claim.until_s
            }
        self._now_s, self._tries = now_s, 0
        self._expired = {seat for seat in self._pool.leased if self._has_expired(seat)}
        self._movable: dict[Seat, bool] = {}

    @property
    def may_claim(self) -> bool:
        return bool(self._expired) and self._tries < _TRIES

    def claim(
        self,
        waiter: Waiter,
        slots: Sequence[int],
        nodes: Nodes,
        fits_elsewhere: Callable[[Seat], bool],
    ) -> Claim | None:
        """`slots`: the GPUs on which the waiter could run if they were empty."""
        self._tries += 1
        pool, claimed = self._pool, {gpu for claim in self.claims.values() for gpu in claim.gpus}
        waited_s = self._now_s - (waiter.since_s or self._now_s) - waiter.ran_s
        worst = rho(waited_s, waiter.job.time_limit_min, waiter.ran_s)
        prices = {}
        for gpu in ((pool.gpus[slot].node, pool.gpus[slot].index) for slot in slots):
            if gpu not in claimed and self._expired.issuperset(seats := pool.on(gpu)):
                each = [self._price(seat, waiter, fits_elsewhere) for seat in seats]
                if max(each, default=0) < worst:
                    prices[gpu] = sum(len(seat.gpus) for seat in seats), max(each, default=0)
        offers: dict[str, list[int]] = {}
        for node, number in sorted(prices, key=prices.__getitem__):
            offers.setdefault(node, []).append(number)
        while found := nodes.alike_gpus(waiter, offers):
            gpus = [(node, number) for node in found[0].split(",") for number in found[1]]
            holders = {s: _MOVES if self._movable[s] else _YIELDS for g in gpus for s in pool.on(g)}
            short = [n for n in found[0].split(",") if not _has_room(waiter, n, holders, nodes)]
            if holders and not short:
                self._expired -= holders.keys()
                claim = Claim(gpus, holders, self._now_s + _CLAIM_S)
                return self.claims.setdefault(waiter.job.job_id, claim)
            del offers[short[0] if short else gpus[0][0]]
        return None

    def recalls(self) -> Iterator[Recall]:
        """They are repeated until the holders have gone, so none depends on one message."""
        for claim in self.claims.values():
            for seat, why in claim.holders.items():
                if seat in self._pool.leased:
                    yield Recall(seat.tenant.job, seat.gpus[0][0], why)

    def _has_expired(self, seat: Seat) -> bool:
        job, request = seat.tenant.job, seat.tenant.request
        lease_s = (request and request.options.lease_s) or math.inf
        recalled = any(seat in claim.holders for claim in self.claims.values())
        return job.state == "RUNNING" and self._now_s >= seat.began_s + lease_s and not recalled

    def _price(self, seat: Seat, waiter: Waiter, fits_elsewhere: Callable[[Seat], bool]) -> float:
        """The holder's rho if it gave way, and waited for the waiter or for another lease."""
        job, request, binding = seat.tenant.job, seat.tenant.request, seat.tenant.binding
        assert request and binding
        if seat not in self._movable:
            alone = len(seat.gpus) == len(self._pool.on(seat.gpus[0])) == 1
            self._movable[seat] = alone and fits_elsewhere(seat)
        lost_s = self._restart_s
        if not self._movable[seat]:
            lost_s += binding.bound_s - (binding.since_s or binding.bound_s) - binding.ran_s
            lost_s += min(expected_s(waiter.job.time_limit_min), request.options.lease_s or 0)
        return rho(lost_s, job.time_limit_min, binding.ran_s + self._now_s - binding.bound_s)


def _has_room(waiter: Waiter, node: str, holders: dict[Seat, str], nodes: Nodes) -> bool:
    """Whether the node has the waiter's CPUs and host memory once the holders have left."""
    leaving = [seat.tenant.job for seat in holders if any(gpu[0] == node for gpu in seat.gpus)]
    return nodes.holds(node, waiter.job, without=leaving)
