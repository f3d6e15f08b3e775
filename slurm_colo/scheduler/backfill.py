"""On mixed nodes, which GPUs a --colo job may take without passing an ordinary job."""

import math
from collections.abc import Collection, Iterator

from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.pool import Pool, Seat
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, rank
from slurm_colo.slurm.records import Gpu

# A turn outlasts the time limit of the job that won it by this share, and by no more than this
# long. Otherwise a sweep's jobs, with equal limits and submitted moments apart, could not share.
_GRACE, _LONGEST_GRACE_S = 0.05, 300


class Backfill:
    """As of one cycle. `now_s` stands still, so jobs with equal time limits may start together."""

    def __init__(self, pool: Pool, nodes: Nodes, ordinary: OrdinaryJobs, now_s: int) -> None:
        self._pool, self._nodes, self._ordinary, self._now_s = pool, nodes, ordinary, now_s
        self._claimed: set[str] = set()

    def claim(self, nodes: Collection[str]) -> None:
        """A job waits for these nodes by ticket, so later ones must leave it the empty GPUs."""
        self._claimed.update(nodes)

    def leads(self, waiter: Waiter, node: str) -> bool:
        rival = self._ordinary.first.get(node)
        return rival is None or waiter.rank > rank(rival)

    def open_to(self, waiter: Waiter) -> Iterator[Gpu]:
        for node in self._nodes.listed:
            name, leads = node.name, self.leads(waiter, node.name)
            may_open = leads and name not in self._claimed
            for number in node.pool_gpus:
                seats = [seat for seat in self._pool.on((name, number)) if _shares(seat)]
                if seats:
                    if leads or self._fits_the_turn(waiter, name, seats):
                        yield name, number
                elif may_open and number not in self._ordinary.holding.get(name, node.pool_gpus):
                    yield name, number

    def _fits_the_turn(self, waiter: Waiter, node: str, seats: Collection[Seat]) -> bool:
        """It must end within the GPU's turn, and leave the first in line its room."""
        in_time = waiter.end_s(self._now_s) <= max(map(self._turn_end_s, seats))
        return in_time and self._nodes.holds(node, waiter.job, self._ordinary.first[node])

    def _turn_end_s(self, seat: Seat) -> float:
        job, binding = seat.tenant.job, seat.tenant.binding
        assert binding
        if job.time_limit_min is None:  # or jobs could join out of turn for ever
            return math.inf if binding.bound_s == self._now_s else -math.inf
        # A guest gets no grace, or each would make room for a later one.
        grace_s = 0 if binding.guest else min(_GRACE * 60 * job.time_limit_min, _LONGEST_GRACE_S)
        return seat.end_s + grace_s


def _shares(seat: Seat) -> bool:
    return seat.tenant.binding is not None and seat.tenant.job.state != "COMPLETING"
