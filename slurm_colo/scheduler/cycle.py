"""One tick: read the pool from Slurm, park again what cannot start, and bind what can."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_colo.config import Settings
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.model import ColoError
from slurm_colo.scheduler import explain, readiness
from slurm_colo.scheduler.backoff import Setbacks
from slurm_colo.scheduler.mixed import Mixed
from slurm_colo.scheduler.order import Order, Ready
from slurm_colo.scheduler.pool import Pool
from slurm_colo.scheduler.quotas import Bar, Limits
from slurm_colo.scheduler.search_budget import Search
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Binding, Request, is_restored, read_request

log = logging.getLogger(__name__)

_NODES_S = 60  # how old the list of nodes may be while no job is ready
# Slurm cannot shrink a running job's shards. Array tasks of unknown size take only these, so that
# their siblings can join once they have been observed; until then the fleet keeps their GPU whole.
_PROBE_SHARDS = 25


class _Bind(NamedTuple):
    why: str
    update: Future[None]


@dataclass
class Outcome:
    jobs: list[Job] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    placed: dict[str, str] = field(default_factory=dict)  # by job id, what it got and why
    waiting: dict[str, str] = field(default_factory=dict)


class Binder:
    def __init__(self, settings: Settings, cluster: Cluster, demands: Demands) -> None:
        self._settings, self._cluster, self._demands = settings, cluster, demands
        self._pool = Pool(settings, demands, cluster.hosts)
        self._order = Order(settings, cluster)
        self._limits = Limits(settings.slurm.partition)
        self._mixed = Mixed(settings, cluster) if settings.slurm.mixed else None
        self._updates = ThreadPoolExecutor(4)  # each is a process of scontrol
        self._nodes: list[Node] = []
        self._nodes_s = -math.inf
        self._setbacks = Setbacks(cluster, self._mixed)
        self._search = Search()
        self.hides_jobs = True

    def tick(self, states: Mapping[str, NodeState], asked: Collection[int] = ()) -> Outcome:
        """`asked`: the jobs whose submitters wait for a decision, however long the queue is."""
        partition, now_s = self._settings.slurm.partition, time.time()
        outcome = Outcome(self._cluster.jobs(partition))
        if self._mixed:
            outcome.jobs = self._mixed.begin(outcome.jobs, now_s)
        tenants, ready = self._sort_out(outcome, now_s)
        # After the jobs, so that one that starts in between is counted twice rather than missed.
        if ready or time.monotonic() > self._nodes_s + _NODES_S:
            self._nodes, self._nodes_s = self._cluster.nodes(partition), time.monotonic()
        outcome.nodes = self._nodes
        if ready:
            runs = (run for state in states.values() for run in state.runs.values())
            self._demands.refresh(outcome.jobs, runs)
            nodes = self._mixed.survey(self._nodes, tenants, now_s) if self._mixed else self._nodes
            self._pool.refresh(nodes, states, tenants)
            self._limits.refresh(nodes, tenants)
            self._search.begin(asked)
            self._place_all(self._order.sort(ready, tenants, now_s), tenants, outcome)
        if self._mixed:
            for job_id, note in self._mixed.end().items():
                outcome.waiting[job_id] += f"; {note}"
        self._search.keep_only(outcome.waiting)
        self._setbacks.keep_only(outcome.waiting.keys() | outcome.placed.keys())
        return outcome

    def _sort_out(self, outcome: Outcome, now_s: float) -> tuple[list[Job], list[Ready]]:
        """The jobs that have their GPUs, and those that may be given some."""
        tenants, ready = [], []
        for job in outcome.jobs:
            if job.pending and is_restored(job.comment):
                outcome.waiting[job.job_id] = f"it was restored to whole GPUs ({job.reason})"
            elif not (job.parked(now_s) or self._park_if_stuck(job, now_s)):
                tenants.append(job)
                outcome.placed[job.job_id] = job.binding.why if job.binding else "has whole GPUs"
            else:
                try:
                    ready.append((job, self._ready_request(job, now_s)))
                except ColoError as reason:
                    outcome.waiting[job.job_id] = str(reason)
        return tenants, ready

    def _ready_request(self, job: Job, now_s: float) -> Request:
        request = read_request(job.comment)
        if request is None:
            raise ColoError("its --colo request is gone from AdminComment; cancel and resubmit it")
        obstacle = readiness.obstacle(job, request, self._settings.access, now_s)
        if reason := obstacle or self._setbacks.reason(job.job_id):
            raise ColoError(reason)
        return request

    def _park_if_stuck(self, job: Job, now_s: float) -> bool:
        if parked := self._setbacks.park_if_stuck(job, now_s):
            self._limits.refused(job)
        return parked

    def _place_all(self, ready: list[Ready], tenants: list[Job], outcome: Outcome) -> None:
        active = Counter(job.array_id for job in tenants)
        binds: dict[str, _Bind] = {}
        if mixed := self._mixed:
            ready = sorted(ready, key=lambda entry: not mixed.has_won(entry[0]))
        for job, request in ready:
            bar = self._limits.bar(job, request)
            won = mixed is not None and mixed.has_won(job)
            throttled = 0 < request.throttle <= active[job.array_id]
            result: _Bind | str = f"its array runs {request.throttle} at a time"
            if not throttled:
                result = self._try(job, request, bar, surely=won)
            if isinstance(result, _Bind):
                binds[job.job_id] = result
                active[job.array_id] += 1
                continue
            outcome.waiting[job.job_id] = result
            lacks_only_room = not (throttled or bar)
            if lacks_only_room and self._order.is_overdue(job):
                self._pool.keep_room_for(job, request)
            if won:  # in vain, and another ticket at once would idle another GPU
                self._setbacks.add(job.job_id, result)
            elif lacks_only_room and mixed and mixed.has_tickets_left:
                nodes = self._pool.nodes_for(job, request)
                active[job.array_id] += mixed.queue(job, request, nodes)
        self._finish(binds, outcome)

    def _try(self, job: Job, request: Request, bar: Bar | None, *, surely: bool) -> _Bind | str:
        """A bind that is under way, or the reason why the job waits."""
        if bar and not bar.gpus:
            return bar.reason
        # Jobs at a limit count as alike, or many of them would use up the search.
        group = (job.uid, bar, request.options, request.gpus) if bar else job.array_id
        kind = group, job.gres, job.cpus, job.mem_mib
        if not surely and (reason := self._search.known_refusal(job, kind)):
            return reason
        began_s = time.monotonic()
        try:
            return self._place(job, request, bar)
        except ColoError as refusal:
            self._search.refuse(job, kind, str(refusal), began_s)
            return str(refusal)

    def _finish(self, binds: Mapping[str, _Bind], outcome: Outcome) -> None:
        for job_id, (why, update) in binds.items():
            try:
                update.result()
            except ColoError as error:
                log.warning("cannot bind job %s: %s", job_id, error)
                self._setbacks.add(job_id, str(error))
                outcome.waiting[job_id] = str(error)
            else:
                log.info("job %s %s", job_id, why)
                outcome.placed[job_id] = why

    def _place(self, job: Job, request: Request, bar: Bar | None) -> _Bind:
        """Begin to bind the job and say what it gets, or raise the reason why it waits."""
        among = self._mixed.open_to(job) if self._mixed else None
        if bar:
            among = list(bar.gpus if among is None else bar.gpus.intersection(among))
        choice, now_s = self._pool.choose(job, request, among), time.time()
        if not choice.gpus:
            raise ColoError(bar.reason if bar else choice.decisions[0].reason)
        probe = choice.demand.memory_mib is None and "_" in job.job_id
        shards = _PROBE_SHARDS if probe else max(each.shards for each in choice.decisions)
        partition = self._settings.slurm.partition
        why = explain.describe(choice, request, partition, name_others=not self.hides_jobs)
        numbers = tuple(sorted(gpu.index for gpu in choice.gpus))
        node = choice.gpus[0].node
        guest = self._mixed is not None and self._mixed.is_out_of_turn(job, node)
        binding = Binding(node, numbers, shards, int(now_s), why, job.nice, guest)
        self._pool.add(job, binding, choice.demand)
        self._limits.take(job, binding)
        if self._mixed:
            self._mixed.seat(job, binding)
        first = self._mixed is not None
        return _Bind(
            why, self._updates.submit(self._cluster.bind, job, request, binding, first=first)
        )
