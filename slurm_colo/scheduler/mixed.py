"""Whether the pool has its nodes to itself, or takes turns with ordinary jobs.

On mixed nodes, a ticket stands in Slurm's queue for each of the first waiting --colo jobs. All of
that state is in Slurm, so after a crash the tickets that are found there are adopted.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from slurm_colo.scheduler.actions import Action, CancelTickets, Demote, RerankTicket, SubmitTicket
from slurm_colo.scheduler.backfill import Turns
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.pool import Pool
from slurm_colo.scheduler.snapshot import PoolJob, Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, rank, runnable
from slurm_colo.slurm.records import TOP_PRIORITY, Gpu
from slurm_colo.slurm.request import Binding
from slurm_colo.slurm.tickets import PREFIX

_MOST_ALIKE, _MOST = 8, 48  # tickets for the same nodes, and in all
_RERANK_S = 10  # priorities drift all the time, and each update is a call to slurmctld


class Sharing:
    """A dedicated pool. A cycle calls `begin`; if jobs are ready, `survey` and the rest; `end`."""

    verdict_s = 5  # after this, a pending reason is about the bound job and not the parked one
    goes_first = False  # whether a bind needs the top priority
    has_tickets_left = False

    def begin(self, snapshot: Snapshot) -> None:
        pass

    def held_whole(self, node: str) -> Collection[int]:
        """The GPUs of jobs that are not the pool's."""
        return ()

    def is_taken(self, binding: Binding) -> bool:
        """Whether an ordinary job took one of these GPUs between our listing and our bind."""
        return any(gpu in self.held_whole(binding.node) for gpu in binding.gpus)

    def survey(self, pool: Pool, nodes: Nodes, pending: Sequence[PoolJob]) -> None:
        pass

    def has_won(self, waiter: Waiter) -> bool:
        return False

    def open_to(self, waiter: Waiter) -> frozenset[Gpu] | None:
        """None: all GPUs."""
        return None

    def is_guest(self, waiter: Waiter, node: str) -> bool:
        return False

    def queue(self, waiter: Waiter, nodes: Collection[str]) -> str | None:
        """Ask for a ticket for a job that could run on these nodes. Says how its ticket stands."""
        return None

    def end(self) -> Iterator[Action]:
        yield from ()


class Mixed(Sharing):
    verdict_s = 15  # its ticket must end first
    goes_first = True

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff

    def begin(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._ordinary = snapshot.ordinary or OrdinaryJobs({}, {})
        self._queued = {each.job.name: each.job for each in snapshot.tickets if each.job.pending}
        self._won = {each.stands_for: each.won for each in snapshot.tickets if each.won}
        self._wishes: dict[str, SubmitTicket] = {}
        self._alike: Counter[frozenset[str]] = Counter()
        self.has_tickets_left = True

    def held_whole(self, node: str) -> Collection[int]:
        return self._ordinary.holding.get(node, ())

    def survey(self, pool: Pool, nodes: Nodes, pending: Sequence[PoolJob]) -> None:
        for ticket in self._snapshot.tickets:
            if ticket.won:  # it is about to be cancelled
                nodes.take(ticket.job, ticket.won[0][0], times=-1)
        self._names = frozenset(node.name for node in nodes.listed)
        first = dict(self._ordinary.first)
        for job in (each.job for each in pending if each.restored and runnable(each.job)):
            for name in self._names:  # a restored job waits for whole GPUs too, on any node
                first[name] = max(first.get(name, job), job, key=rank)
        ordinary = replace(self._ordinary, first=first)
        self._turns = Turns(pool, nodes, ordinary, int(self._snapshot.now_s))

    def has_won(self, waiter: Waiter) -> bool:
        return waiter.job.job_id in self._won

    def open_to(self, waiter: Waiter) -> frozenset[Gpu]:
        return frozenset([*self._won.get(waiter.job.job_id, ()), *self._turns.open_to(waiter)])

    def is_guest(self, waiter: Waiter, node: str) -> bool:
        return not (self.has_won(waiter) or self._turns.leads(waiter, node))

    def queue(self, waiter: Waiter, nodes: Collection[str]) -> str | None:
        job, where = waiter.job, frozenset(nodes)
        if not where or self._alike[where] >= _MOST_ALIKE:
            return None
        self._alike[where] += 1
        self._turns.claim(where)
        # Among equal priorities Slurm goes by age, and a ticket is younger than its job.
        leads = all(self._turns.leads(waiter, node) for node in where)
        priority = min(waiter.priority + leads, TOP_PRIORITY - 1)
        # The name changes with whatever the ticket asks for, so that a stale ticket is replaced.
        terms = sorted(where), job.cpus, job.mem_mib, job.time_limit_min
        name = f"{PREFIX}{job.job_id}:{zlib.crc32(repr(terms).encode()):08x}"
        self._wishes[name] = SubmitTicket(name, job, waiter.request, self._names - where, priority)
        self.has_tickets_left = len(self._wishes) < _MOST
        if error := self._backoff.reason(name):
            return f"Slurm refused its ticket ({error}); tell your admin"
        if (ticket := self._queued.get(name)) and not runnable(ticket):
            return f"its ticket, job {ticket.job_id}, is blocked ({ticket.reason})"
        return "it queues with the ordinary jobs for a turn"

    def end(self) -> Iterator[Action]:
        now_s = self._snapshot.now_s
        for job in (each.job for each in self._snapshot.jobs):
            if job.priority == TOP_PRIORITY and (job.parked(now_s) or not job.pending):
                yield Demote(job)
        kept = {name: ticket for name, ticket in self._queued.items() if name in self._wishes}
        tickets = (each.job for each in self._snapshot.tickets)
        if spent := [ticket for ticket in tickets if kept.get(ticket.name) is not ticket]:
            yield CancelTickets(spent)
        for name, wish in self._wishes.items():
            if name not in kept:
                if name not in self._backoff:
                    yield wish
            elif kept[name].priority != wish.priority and ("rerank", name) not in self._backoff:
                self._backoff.add(("rerank", name), _RERANK_S)
                yield RerankTicket(kept[name], wish.priority)
