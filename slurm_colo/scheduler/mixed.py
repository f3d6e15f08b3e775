"""Mixed nodes: keeps a ticket in Slurm's queue for each of the first waiting --colo jobs.

It holds nothing that Slurm does not, so after a crash it adopts the tickets that it finds.
"""

import logging
import math
import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.scheduler.backfill import Turns
from slurm_colo.slurm import ordinary_jobs, tickets
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import read_config
from slurm_colo.slurm.records import TOP_PRIORITY, Gpu, Job, Node
from slurm_colo.slurm.release import controller_release, require_mixed
from slurm_colo.slurm.request import Binding, Request, is_restored

log = logging.getLogger(__name__)

_MOST_ALIKE, _MOST = 8, 48  # tickets for the same nodes, and in all
_RERANK_S = 10  # priorities drift all the time, and each update is a call to slurmctld
_RETRY_S = 30


class _Wish(NamedTuple):
    job: Job
    request: Request
    nodes: frozenset[str]
    priority: int

    @property
    def name(self) -> str:
        """It changes with whatever the ticket asks for, so that a stale ticket is replaced."""
        job = self.job
        terms = sorted(self.nodes), job.cpus, job.mem_mib, job.time_limit_min
        return f"{tickets.PREFIX}{job.job_id}:{zlib.crc32(repr(terms).encode()):08x}"


@contextmanager
def _or_next_tick() -> Iterator[None]:
    """For a change to a job that may have ended since it was listed."""
    try:
        yield
    except ColoError as error:
        log.info("%s", error)


class Mixed:
    """A tick calls `begin`; if jobs are ready, `survey` and the methods about a job; then `end`."""

    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._partition, self._cluster = settings.slurm.partition, cluster
        self._lasts_s = math.ceil(2 * settings.dispatcher.tick_s) + 10
        self._reranked_s = -math.inf
        self._refused: dict[str, tuple[float, str]] = {}  # by ticket: the next try, and why
        self._checked = False

    def begin(self, jobs: Sequence[Job], now_s: float) -> list[Job]:
        """Returns the pool's jobs without the tickets."""
        if not self._checked:
            require_mixed(controller_release(read_config()))
            self._checked = True
        self._tickets = [j for j in jobs if tickets.is_ticket(j) and j.state != "COMPLETING"]
        self._holding: dict[str, frozenset[int]] | None = None
        self._wishes: dict[str, _Wish] = {}
        self._alike: Counter[frozenset[str]] = Counter()
        self._jobs = [self._demoted(job, now_s) for job in jobs if not tickets.is_ticket(job)]
        return self._jobs

    def was_beaten(self, binding: Binding) -> bool:
        """Whether an ordinary job took one of these GPUs between our listing and our bind."""
        if self._holding is None:
            self._holding = ordinary_jobs.read_holding(self._partition)
        return not self._holding.get(binding.node, frozenset()).isdisjoint(binding.gpus)

    def survey(self, nodes: Sequence[Node], tenants: Sequence[Job], now_s: float) -> list[Node]:
        """Returns the nodes as they will be once the running tickets are gone."""
        by_name = {node.name: node for node in nodes}
        self._won: dict[str, list[Gpu]] = {}
        for ticket in self._tickets:
            name, numbers = ("", ()) if ticket.pending else tickets.won(ticket)
            if node := by_name.get(name):
                self._won[ticket.name.split(":")[1]] = [(name, number) for number in numbers]
                by_name[name] = replace(
                    node,
                    free_cpus=node.free_cpus + ticket.cpus,
                    free_mem_mib=node.free_mem_mib + ticket.mem_mib,
                )
        self._nodes = list(by_name.values())
        found = ordinary_jobs.read_rivals(self._cluster, self._partition, nodes)
        for job in self._jobs:  # a restored job waits for whole GPUs too, on any node
            if job.pending and is_restored(job.comment) and ordinary_jobs.runnable(job):
                for name in by_name:
                    found.first[name] = max(found.first.get(name, job), job, key=ordinary_jobs.rank)
        self._turns = Turns(self._nodes, found, now_s)
        for job in tenants:
            if job.binding:
                self._turns.seat(job, job.binding, just_bound=False)
        return self._nodes

    def has_won(self, job: Job) -> bool:
        return job.job_id in self._won

    def open_to(self, job: Job) -> list[Gpu]:
        return [*self._won.get(job.job_id, ()), *self._turns.open_to(job)]

    def is_out_of_turn(self, job: Job, node: str) -> bool:
        return not (self.has_won(job) or self._turns.leads(job, node))

    def seat(self, job: Job, binding: Binding) -> None:
        self._turns.seat(job, binding, just_bound=True)

    @property
    def has_tickets_left(self) -> bool:
        return len(self._wishes) < _MOST

    def queue(self, job: Job, request: Request, nodes: Collection[str]) -> bool:
        """Ask for a ticket for a job that could run on these nodes. Says whether it gets one."""
        where = frozenset(nodes)
        if not where or self._alike[where] >= _MOST_ALIKE:
            return False
        self._alike[where] += 1
        self._turns.claim(where)
        # Among equal priorities Slurm goes by age, and a ticket is younger than its job.
        leads = all(self._turns.leads(job, node) for node in where)
        wish = _Wish(job, request, where, min(job.priority + leads, TOP_PRIORITY - 1))
        self._wishes[wish.name] = wish
        return True

    def end(self) -> dict[str, str]:
        """Call it after the binds. Returns, by job id, how its ticket stands."""
        kept = {t.name: t for t in self._tickets if t.pending and t.name in self._wishes}
        with _or_next_tick():
            tickets.cancel([t for t in self._tickets if kept.get(t.name) is not t])
        if time.monotonic() > self._reranked_s + _RERANK_S:
            self._reranked_s = time.monotonic()
            for name, ticket in kept.items():
                if ticket.priority != self._wishes[name].priority:
                    with _or_next_tick():
                        tickets.set_priority(ticket, self._wishes[name].priority)
        self._refused = {k: v for k, v in self._refused.items() if v[0] > time.monotonic()}
        notes = {}
        for name, wish in self._wishes.items():
            note = "it queues with the ordinary jobs for a turn"
            if name not in kept:
                note = self._issue(wish) or note
            elif not ordinary_jobs.runnable(kept[name]):
                note = f"its ticket, job {kept[name].job_id}, is blocked ({kept[name].reason})"
            notes[wish.job.job_id] = note
        return notes

    def _issue(self, wish: _Wish) -> str | None:
        """Returns why it could not."""
        if wish.name not in self._refused:
            try:
                tickets.submit(
                    wish.name,
                    wish.job,
                    wish.request,
                    partition=self._partition,
                    exclude={node.name for node in self._nodes} - wish.nodes,
                    priority=wish.priority,
                    lasts_s=self._lasts_s,
                )
            except ColoError as error:
                log.warning("no ticket for job %s: %s", wish.job.job_id, error)
                self._refused[wish.name] = time.monotonic() + _RETRY_S, str(error)
            else:
                return None
        return f"Slurm refused its ticket ({self._refused[wish.name][1]}); tell your admin"

    @staticmethod
    def _demoted(job: Job, now_s: float) -> Job:
        if job.priority != TOP_PRIORITY or (job.pending and not job.parked(now_s)):
            return job
        with _or_next_tick():
            tickets.demote(job)
        return replace(job, priority=1)  # until the next listing tells its own
