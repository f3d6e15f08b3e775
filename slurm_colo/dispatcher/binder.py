"""One tick: read the pool from Slurm, park again what cannot start, and bind what can."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from slurm_colo.config import Settings
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.pool import Choice, Pool
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.model import ColoError, Options, format_size
from slurm_colo.placement import Demand
from slurm_colo.protocol import GpuStatus
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Binding, Request, read_request

log = logging.getLogger(__name__)

_START_S = 60  # how long Slurm's scheduler may take to look at a bound job
_VERDICT_S = 5  # after this, a pending reason is about the bound job and not the parked one
_RETRY_S = 30
_PATIENCE_S = 600  # then a waiting job has a GPU kept for it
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
        self._setbacks: dict[str, tuple[float, str]] = {}  # by job id: until when, and why
        self.hides_jobs = True

    def tick(self, states: Mapping[str, NodeState]) -> Outcome:
        partition, now_s = self._settings.slurm.partition, time.time()
        # Jobs first: one that starts between the two listings is then counted twice, not missed.
        jobs = self._cluster.jobs(partition)
        outcome = Outcome(jobs, self._cluster.nodes(partition))
        self._setbacks = {key: value for key, value in self._setbacks.items() if value[0] > now_s}
        self._demands.begin_tick(jobs, (run for s in states.values() for run in s.runs.values()))
        pool = Pool(self._settings, outcome.nodes, states, self._cluster.hosts)
        active: Counter[int] = Counter()
        queue = []
        for job in jobs:
            binding = job.binding
            if job.parked(now_s) or not binding or self._park_if_stuck(job, binding, now_s):
                queue += [job] if job.pending else []
                continue
            active[job.array_id] += 1
            outcome.placed[job.job_id] = binding.why
            if gpu := pool.gpu(binding):
                pool.add(job, binding, self._tenant_demand(job, gpu))
        for job in sorted(queue, key=lambda job: (-job.priority, job.array_id)):
            try:
                outcome.placed[job.job_id] = self._place(job, pool, active[job.array_id], now_s)
                active[job.array_id] += 1
            except ColoError as reason:
                outcome.waiting[job.job_id] = str(reason)
        return outcome

    def _tenant_demand(self, job: Job, gpu: GpuStatus) -> Demand:
        try:
            request = read_request(job.comment)
            if request:
                return self._demands.of(job, request, gpu.model)
        except ColoError as error:
            log.debug("job %s counts as a whole GPU: %s", job.job_id, error)
        return Demand.of(Options())

    def _park_if_stuck(self, job: Job, binding: Binding, now_s: float) -> bool:
        """A bound job that cannot start blocks its whole node, and a requeued one keeps its GPU."""
        if not job.pending:
            return False
        age_s = now_s - binding.bound_s
        undecided = job.reason in ("None", "BeginTime", "Priority")
        if job.eligible_s > now_s + _VERDICT_S:
            setback = float(job.eligible_s), "it was requeued"
        elif age_s > (_START_S if undecided else _VERDICT_S):
            setback = now_s + _RETRY_S, f"Slurm did not start it ({job.reason})"
        else:
            return False
        try:
            self._cluster.park(job)
        except ColoError as error:  # most likely it has just started
            log.info("job %s stays bound: %s", job.job_id, error)
            return False
        log.info("job %s is parked again: %s", job.job_id, setback[1])
        self._setbacks[job.job_id] = setback
        return True

    def _place(self, job: Job, pool: Pool, active_siblings: int, now_s: float) -> str:
        """Bind the job and say what it got, or raise ColoError with the reason why it waits."""
        request = read_request(job.comment)
        if request is None:
            raise ColoError("it is in the pool without a --colo request; cancel and resubmit it")
        if reason := self._not_ready(job, request, active_siblings, now_s):
            raise ColoError(reason)
        choice = pool.choose(job, request, lambda model: self._demands.of(job, request, model))
        decision, demand, gpu = choice.decision, choice.demand, choice.gpu
        if gpu is None or demand is None:
            if now_s - max(job.submit_s, request.begin) > _PATIENCE_S:
                pool.keep_one_for(job, request)
            raise ColoError(decision.reason)
        probe = demand.memory_mib is None and "_" in job.job_id
        shards = _PROBE_SHARDS if probe else decision.shards
        why = self._describe(choice, gpu, request)
        binding = Binding(gpu.node, gpu.index, shards, int(now_s), why)
        try:
            self._cluster.bind(job, request.gres, binding)
        except ColoError as error:
            log.warning("cannot bind job %s: %s", job.job_id, error)
            self._setbacks[job.job_id] = now_s + _RETRY_S, str(error)
            raise
        pool.add(job, binding, demand)
        log.info("job %s %s", job.job_id, why)
        return why

    def _not_ready(
        self, job: Job, request: Request, active_siblings: int, now_s: float
    ) -> str | None:
        if job.priority == 0:
            return f"it is held ({job.reason}); see scontrol release"
        if job.dependency:
            return f"it depends on {job.dependency}"
        if request.begin > now_s:
            return f"it may begin at {datetime.fromtimestamp(request.begin):%Y-%m-%d %H:%M:%S}"
        if 0 < request.throttle <= active_siblings:
            return f"its array runs {request.throttle} at a time"
        if setback := self._setbacks.get(job.job_id):
            return f"{setback[1]}; next try in {setback[0] - now_s:.0f} s"
        return None

    def _describe(self, choice: Choice, gpu: GpuStatus, request: Request) -> str:
        decision = choice.decision
        place = f"{gpu.node} GPU {gpu.index}"
        terms = (
            f"{format_size(decision.memory_mib)}, {request.options.threads_pct or 100}% of threads"
        )
        if decision.neighbours:
            others = f"job{'s' * (len(decision.neighbours) > 1)} {', '.join(decision.neighbours)}"
            correlation = "n/a" if decision.correlation is None else f"{decision.correlation:.2f}"
            text = (
                f"shares {place} with {'other work' if self.hides_jobs else others} "
                f"(correlation {correlation}, {terms})"
            )
        else:
            text = f"takes the empty {place} ({terms})"
        notes = [decision.reason, choice.demand.note if choice.demand else None]
        if request.partition:
            notes.append(f"it runs in {self._settings.slurm.partition}, not {request.partition}")
        return f"{text}: {'; '.join(note for note in notes if note)}"
