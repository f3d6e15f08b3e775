"""One tick: read the pool from Slurm, park again what cannot start, and bind what can."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from slurm_colo.config import Settings
from slurm_colo.dispatcher import readiness, wording
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.limits import Bar, Limits
from slurm_colo.dispatcher.mixed import Mixed
from slurm_colo.dispatcher.order import Order, Ready
from slurm_colo.dispatcher.pool import Pool
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.model import ColoError
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Binding, Request, is_restored, read_request

log = logging.getLogger(__name__)

_START_S = 60  # how long Slurm's scheduler may take to look at a bound job
_VERDICT_S = 5  # after this, a pending reason is about the bound job and not the parked one
_HANDOVER_S = 15  # the same on mixed nodes, where its ticket must end first
_RETRY_S = 30
_NODES_S = 60  # how old the list of nodes may be while no job is ready
_LONGEST_SETBACK_S = 600
# A tick spends this long on jobs that turn out not to fit, in their order, and as long again on
# later ones that it has not tried lately.
_SEARCH_S = 0.08
# Slurm cannot shrink a running job's shards. Array tasks of unknown size take only these, so that
# their siblings can join once they have been observed; until then the fleet keeps their GPU whole.
_PROBE_SHARDS = 25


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
        # By job id, a time on the monotonic clock and a reason.
        self._setbacks: dict[str, tuple[float, str]] = {}  # not to be tried before then
        self._refusals: dict[str, tuple[float, str]] = {}  # it did not fit then
        self._failed_starts: Counter[str] = Counter()
        self.hides_jobs = True

    def tick(self, states: Mapping[str, NodeState], asked: Collection[int] = ()) -> Outcome:
        """`asked`: the jobs whose submitters wait for a decision, however long the queue is."""
        partition, now_s = self._settings.slurm.partition, time.time()
        self._setbacks = {k: v for k, v in self._setbacks.items() if v[0] > time.monotonic()}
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
            self._place_all(self._order.sort(ready, tenants, now_s), tenants, asked, outcome)
        if self._mixed:
            for job_id, note in self._mixed.end().items():
                outcome.waiting[job_id] += f"; {note}"
        self._refusals = {k: v for k, v in self._refusals.items() if k in outcome.waiting}
        for job_id in list(self._failed_starts):
            if job_id not in outcome.waiting and job_id not in outcome.placed:
                del self._failed_starts[job_id]
        return outcome

    def _sort_out(self, outcome: Outcome, now_s: float) -> tuple[list[Job], list[Ready]]:
        """The jobs that have their GPUs, and those that may be given some."""
        tenants, ready = [], []
        for job in outcome.jobs:
            if job.pending and is_restored(job.comment):
                outcome.waiting[job.job_id] = f"it was restored to whole GPUs ({job.reason})"
            elif not (job.parked(now_s) or (job.pending and self._park_if_stuck(job, now_s))):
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
        if reason := readiness.obstacle(job, request, self._settings.access, now_s):
            raise ColoError(reason)
        if setback := self._setbacks.get(job.job_id):
            raise ColoError(f"{setback[1]}; next try in {setback[0] - time.monotonic():.0f} s")
        return request

    def _park_if_stuck(self, job: Job, now_s: float) -> bool:
        """A bound job that cannot start blocks its whole node, and a requeued one keeps its GPU."""
        if not (binding := job.binding):
            return False  # not ours: it was queued before its partition became the pool
        undecided = job.reason in ("None", "BeginTime", "Priority")
        verdict_s = _HANDOVER_S if self._mixed else _VERDICT_S
        if job.eligible_s > now_s + _VERDICT_S:
            delay_s, reason = min(job.eligible_s - now_s, _LONGEST_SETBACK_S), "it was requeued"
        elif self._mixed and self._mixed.was_beaten(binding):
            delay_s, reason = 1, "an ordinary job took its GPU first"
        elif abs(now_s - binding.bound_s) > (_START_S if undecided else verdict_s):
            # Ever longer, since each such try keeps other jobs off the node for a moment.
            delay_s = min(_RETRY_S * 2 ** self._failed_starts[job.job_id], _LONGEST_SETBACK_S)
            self._failed_starts[job.job_id] += 1
            reason = f"Slurm did not start it ({job.reason})"
        else:
            return False
        try:
            self._cluster.park(job)
        except ColoError as error:  # most likely it has just started
            log.info("job %s stays bound: %s", job.job_id, error)
            return False
        log.info("job %s is parked again: %s", job.job_id, reason)
        self._limits.refused(job)
        self._setbacks[job.job_id] = time.monotonic() + delay_s, reason
        return True

    def _place_all(
        self, ready: list[Ready], tenants: list[Job], asked: Collection[int], outcome: Outcome
    ) -> None:
        active = Counter(job.array_id for job in tenants)
        alike: dict[object, str] = {}  # what one task of an array was told goes for the next
        binds: dict[str, tuple[str, Future[None]]] = {}
        searched_s = 0.0
        if mixed := self._mixed:
            ready = sorted(ready, key=lambda entry: not mixed.has_won(entry[0]))
        for job, request in ready:
            began_s, bar = time.monotonic(), self._limits.bar(job, request)
            # Jobs at a limit count as alike, or many of them would use up the search.
            group = (job.uid, bar, request.options, request.gpus) if bar else job.array_id
            kind = group, job.gres, job.cpus, job.mem_mib
            tried_s, reason = self._refusals.get(job.job_id, (-math.inf, "others come first"))
            allowance_s = _SEARCH_S * (2 if began_s > tried_s + _RETRY_S else 1)
            won = mixed is not None and mixed.has_won(job)
            if throttled := 0 < request.throttle <= active[job.array_id]:
                reason = f"its array runs {request.throttle} at a time"
            elif bar and not bar.gpus:
                reason = bar.reason
            elif kind in alike and not won:
                reason = alike[kind]
            elif searched_s < allowance_s or job.array_id in asked or won:
                try:
                    binds[job.job_id] = self._place(job, request, bar)
                    active[job.array_id] += 1
                    continue
                except ColoError as refusal:
                    reason = alike[kind] = str(refusal)
                self._refusals[job.job_id] = began_s, reason
                searched_s += time.monotonic() - began_s
            outcome.waiting[job.job_id] = reason
            if not (throttled or bar) and self._order.is_overdue(job):
                self._pool.keep_room_for(job, request)
            if won:  # in vain, and another ticket at once would idle another GPU
                self._setbacks[job.job_id] = time.monotonic() + _RETRY_S, reason
            elif mixed and mixed.has_tickets_left and not (throttled or bar):
                nodes = self._pool.nodes_for(job, request)
                active[job.array_id] += mixed.queue(job, request, nodes)
        for job_id, (why, update) in binds.items():
            try:
                update.result()
            except ColoError as error:
                log.warning("cannot bind job %s: %s", job_id, error)
                self._setbacks[job_id] = time.monotonic() + _RETRY_S, str(error)
                outcome.waiting[job_id] = str(error)
            else:
                log.info("job %s %s", job_id, why)
                outcome.placed[job_id] = why

    def _place(self, job: Job, request: Request, bar: Bar | None) -> tuple[str, Future[None]]:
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
        why = wording.describe(choice, request, partition, name_others=not self.hides_jobs)
        numbers = tuple(sorted(gpu.index for gpu in choice.gpus))
        binding = Binding(choice.gpus[0].node, numbers, shards, int(now_s), why, job.nice)
        self._pool.add(job, binding, choice.demand)
        self._limits.take(job, binding)
        if self._mixed:
            self._mixed.seat(job, binding)
        first = self._mixed is not None
        return why, self._updates.submit(self._cluster.bind, job, request, binding, first=first)
