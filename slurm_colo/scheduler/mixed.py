"""Whether the pool has its nodes to itself, or takes turns with ordinary jobs.

On mixed nodes, a ticket stands in Slurm's queue for each of the first waiting --colo jobs. All of
that state is in Slurm, so after a crash the tickets that are found there are adopted.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from slurm_colo.scheduler.actions import (
    Action,
    CancelTickets,
    Demote,
    Exclude,
    RerankTicket,
    SubmitTicket,
)
from slurm_colo.scheduler.backfill import Backfill
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.pool import Pool
from slurm_colo.scheduler.snapshot import PoolJob, Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.constraint import hosts
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, rank, runnable
from slurm_colo.slurm.records import TOP_PRIORITY, Gpu, Job
from slurm_colo.slurm.request import Binding
from slurm_colo.slurm.tickets import PREFIX

_MOST_ALIKE, _MOST = 8, 48  # tickets for the same nodes, and in all
_REFUSED_S, _CLOSED_S = 30, 600
_RERANK_S = 10  # priorities drift all the time, and each update is a call to slurmctld


class Dedicated:
    """A dedicated pool. A cycle calls `begin`; if jobs are ready, `survey` and the rest; `end`."""

    verdict_s = 5  # after this, a pending reason is about the bound job and not the parked one
    has_tickets_left = False

    def begin(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._ordinary = snapshot.ordinary or OrdinaryJobs({}, {})
        # Once a job cannot start, Slurm leaves those behind it in its partition to the backfill.
        self.has_rivals = any(runnable(each.job) for each in self._ordinary.queue)
        self.goes_first = self.has_rivals  # whether a bind needs the top priority

    @property
    def closed_nodes(self) -> Collection[str]:
        """To ordinary jobs."""
        return [node.name for node in self._snapshot.nodes]

    def held_whole(self, node: str) -> Collection[int]:
        """The GPUs of ordinary jobs."""
        return self._ordinary.holding.get(node, ())

    def is_taken(self, binding: Binding) -> bool:
        """Whether an ordinary job took one of these GPUs between our listing and our bind."""
        return any(number in self.held_whole(node) for node, number in binding.places)

    def leads(self, waiter: Waiter, node: str) -> bool:
        """Whether no ordinary job is before it in line for the node."""
        return True

    def needs_slurm(self, waiter: Waiter) -> bool:
        """Whether only Slurm's own queue can get the job what it would have without --colo."""
        return False

    def survey(self, pool: Pool, nodes: Nodes, pending: Sequence[PoolJob]) -> None:
        pass

    def has_won(self, waiter: Waiter) -> bool:
        return False

    def open_to(self, waiter: Waiter) -> frozenset[Gpu] | None:
        """None: all GPUs. An ordinary job gets into a pool only by an admin's hand."""
        if not any(self._ordinary.holding.values()):
            return None
        nodes = self._snapshot.nodes
        return frozenset((n.name, gpu) for n in nodes for gpu in n.pool_gpus - n.held_whole)

    def is_guest(self, waiter: Waiter, node: str) -> bool:
        return False

    def refused(self, ticket: SubmitTicket, error: str) -> None:
        pass

    def queue(self, waiter: Waiter, nodes: Collection[str]) -> str | None:
        """Ask for a ticket for a job that could run on these nodes. Says how its ticket stands."""
        return None

    def end(self, on_top: Sequence[Job]) -> Iterator[Action]:
        """`on_top`: the jobs that have the top priority."""
        now_s = self._snapshot.now_s
        for job in on_top:
            if job.parked(now_s) or not job.pending:
                yield Demote(job)
        # job_submit has done so, but for jobs that were queued before these nodes were set aside.
        if self._ordinary.queue and (closed := set(self.closed_nodes)):
            free = (e for e in self._ordinary.queue if e.gpus and not closed <= hosts(e.exclude))
            yield from (Exclude(each, closed) for each in islice(free, _MOST))


class Mixed(Dedicated):
    verdict_s = 15  # its ticket must end first

    def __init__(self, backoff: Backoff, partition: str) -> None:
        self._backoff, self._partition = backoff, partition

    def begin(self, snapshot: Snapshot) -> None:
        super().begin(snapshot)
        self.goes_first, self.has_rivals = True, False
        self._queued = {each.job.name: each.job for each in snapshot.tickets if each.job.pending}
        self._won = {each.stands_for: each.won for each in snapshot.tickets if each.won}
        self._wishes: dict[str, SubmitTicket] = {}
        self._alike: Counter[object] = Counter()
        self.has_tickets_left = True

    @property
    def closed_nodes(self) -> Collection[str]:
        return ()

    def leads(self, waiter: Waiter, node: str) -> bool:
        return self._backfill.leads(waiter, node)

    def needs_slurm(self, waiter: Waiter) -> bool:
        """A ticket in our own partition preempts nobody."""
        preempts = self._snapshot.site.preemption.victims_of(waiter.job)
        return bool(preempts) and self._is_closed(waiter.job)

    def refused(self, ticket: SubmitTicket, error: str) -> None:
        if ticket.partition == self._partition:
            self._backoff.add(ticket.name, _REFUSED_S, error)
        else:
            self._backoff.add(("closed", ticket.job.partition, ticket.job.qos), _CLOSED_S)

    def _is_closed(self, job: Job) -> bool:
        """Whether the job's partition or QOS has lately not let in a ticket."""
        return ("closed", job.partition, job.qos) in self._backoff

    def survey(self, pool: Pool, nodes: Nodes, pending: Sequence[PoolJob]) -> None:
        for ticket in self._snapshot.tickets:
            for name in {name for name, _ in ticket.won}:  # it is about to be cancelled
                nodes.take(ticket.job, name, times=-1)
        self._names = frozenset(node.name for node in (*nodes.listed, *self._ordinary.nodes))
        first = dict(self._ordinary.first)
        for job in (each.job for each in pending if each.restored and runnable(each.job)):
            for node in nodes.listed:  # a restored job waits for whole GPUs too
                if not node.partitions.isdisjoint(job.partitions):
                    first[node.name] = max(first.get(node.name, job), job, key=rank)
        ordinary = replace(self._ordinary, first=first)
        self._backfill = Backfill(pool, nodes, ordinary, int(self._snapshot.now_s))

    def has_won(self, waiter: Waiter) -> bool:
        return waiter.job.job_id in self._won

    def open_to(self, waiter: Waiter) -> frozenset[Gpu]:
        return frozenset([*self._won.get(waiter.job.job_id, ()), *self._backfill.open_to(waiter)])

    def is_guest(self, waiter: Waiter, node: str) -> bool:
        leads = all(self._backfill.leads(waiter, each) for each in node.split(","))
        return not (self.has_won(waiter) or leads)

    def queue(self, waiter: Waiter, nodes: Collection[str]) -> str | None:
        job, where = waiter.job, frozenset(nodes)
        if len(where) < waiter.request.node_count or self._alike[where] >= _MOST_ALIKE:
            return None
        self._alike[where] += 1
        self._backfill.claim(where)
        # Among equal priorities Slurm goes by age, and a ticket is younger than its job.
        leads = all(self._backfill.leads(waiter, node) for node in where)
        priority = min(waiter.priority + leads, TOP_PRIORITY - 1)
        partition, qos = job.partition, None
        if self._is_closed(job):
            partition = self._partition
            priority = TOP_PRIORITY - 1 if leads else priority  # since its tier may be lower
        elif (preemption := self._snapshot.site.preemption).by_qos and preemption.victims_of(job):
            qos = job.qos
        # The name changes with whatever the ticket asks for, so that a stale ticket is replaced.
        terms = sorted(where), job.cpus, job.mem_mib, job.time_limit_min, partition, qos
        name = f"{PREFIX}{job.job_id}:{zlib.crc32(repr(terms).encode()):08x}"
        wish = SubmitTicket(
            name, job, waiter.request, self._names - where, priority, partition, qos
        )
        self._wishes[name] = wish
        self.has_tickets_left = len(self._wishes) < _MOST
        if error := self._backoff.reason(name):
            return f"Slurm refused its ticket ({error}); tell your admin"
        if (ticket := self._queued.get(name)) and not runnable(ticket):
            if partition != self._partition:
                self.refused(wish, ticket.reason)
            return f"its ticket, job {ticket.job_id}, is blocked ({ticket.reason})"
        return "it queues with the ordinary jobs for a turn"

    def end(self, on_top: Sequence[Job]) -> Iterator[Action]:
        yield from super().end(on_top)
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
