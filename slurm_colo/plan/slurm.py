"""The replay's stand-in for Slurm. It feeds the dispatcher's own scheduler.

It is told of a job only what the dispatcher would be, and never sees what the job will do.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.model import Latency, Options, SloStatus
from slurm_colo.placement import Demand
from slurm_colo.plan.cluster import SHARDS
from slurm_colo.plan.history import History
from slurm_colo.plan.workload import Request
from slurm_colo.rpc.messages import GpuStatus, JobStatus, Stops
from slurm_colo.scheduler.actions import Bind, Recall, Wait
from slurm_colo.scheduler.cycle import Scheduler
from slurm_colo.scheduler.snapshot import NodeState, PoolJob, Site, Snapshot
from slurm_colo.slurm import records
from slurm_colo.slurm import request as colo
from slurm_colo.slurm.records import PARKED_S, Job, Node

TRY_S = 0.01  # what the scheduler is told that a try costs, so that a replay repeats exactly
_PLENTY = 2**40
_SITE, _STOPS = Site(), Stops()
_HOPELESS = [JobStatus(job_id="", uid=0, slo=SloStatus("", 0, "unattainable"))]
_demand = lru_cache(maxsize=1024)(Demand.of)


def _changed(job: Job, **fields: object) -> Job:
    """As `replace`, which takes ten times as long for a class of so many fields."""
    changed = object.__new__(Job)
    object.__setattr__(changed, "__dict__", vars(job) | fields)
    return changed


class Slurm:
    """GPUs are numbered through all nodes. Without `node_gpus` they are all in one."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        gpu_mem_mib: int,
        gpus: int | None,
        node_gpus: int | None,
    ) -> None:
        self._history, self._gpu_mem_mib = history, gpu_mem_mib
        self._node_gpus, self._elastic = node_gpus, gpus is None
        self.scheduler = Scheduler(settings, crowded=self._elastic, explains=False)
        self.scheduler.pool.all_preloaded = settings.watcher.preload
        self._jobs: dict[str, PoolJob] = {}
        self.requests: dict[int, Request] = {}
        self._looked_up: dict[int, object] = {}  # as the dispatcher, it knows a script once it asks
        self._uids: dict[str, int] = {}
        self._gpus: list[GpuStatus] = []
        self._nodes: list[Node] = []
        self._states: dict[str, NodeState] = {}
        self._spans_share = str(settings.placement.policy) != SHARDS
        self._swap_mib = settings.watcher.swap_mib
        self._closed: set[int] = set()  # the GPUs that take no training
        self.waiting = 0
        self.recalled: dict[int, str] = {}  # the jobs that must leave for their lease, and why
        self._add_gpus(gpus or 0)

    def submit(
        self, number: int, request: Request, last: colo.Binding | None = None, begin_s: float = 0
    ) -> None:
        """`last`: as the watcher leaves it in a job that it requeues."""
        nodes = math.ceil(request.gpus / (self._node_gpus or request.gpus))
        job = _changed(
            records.BLANK_JOB,
            job_id=f"{number}_0" if "_" in request.job_id else str(number),
            time_limit_min=request.time_limit_min,
            array_id=number,
            uid=self._uids.setdefault(request.user, len(self._uids)),
            state="PENDING",
            priority=1,
            submit_s=int(request.submit_s),
            eligible_s=int(request.submit_s) + PARKED_S,
            batch=not request.interactive,
            requeue=not request.interactive,
            comment=f"colo/1?role=train&consent={request.restartable:d}",
        )
        options = request.options
        if nodes > 1 and not self._spans_share:  # after two setbacks a job runs alone
            options, last = Options(), colo.Binding("", (), 0, 0, "", setbacks=colo.ALONE_AFTER)
        count = math.ceil(request.gpus / nodes)
        asked = colo.Request(
            options, count, begin=int(begin_s), node_count=nodes, consent=request.restartable
        )
        self.requests[number] = request
        if last and not request.interactive:
            self._looked_up[number] = request.program
        self._jobs[job.job_id] = PoolJob(job, asked, last)
        self.waiting += 1

    def finish(self, number: int, job_id: str) -> None:
        self._history.close_latencies(self.requests.pop(number).program, number)
        self.recalled.pop(number, None)
        self._looked_up.pop(number, None)
        del self._jobs[job_id]

    def start_jobs(self, now_s: float) -> Iterator[tuple[Bind, list[int]]]:
        """Each job that starts, with its GPUs. An elastic cluster grows until none waits."""
        while self.waiting:
            jobs = list(self._jobs.values())
            snapshot = Snapshot(
                now_s, now_s + _PLENTY, jobs, self._nodes, self._states, _SITE, stops=_STOPS
            )
            actions = self.scheduler.schedule(snapshot, self, count(0, TRY_S).__next__)
            for action in [each for each in actions if type(each) is not Wait]:
                if isinstance(action, Bind):
                    yield action, self._start(action)
                elif isinstance(action, Recall) and not self._elastic:  # which would rather grow
                    self.recalled[action.job.array_id] = action.why
            if not self._elastic and not self.scheduler.unfinished:
                return
            if self._elastic:
                waiting = (self._jobs[a.job.job_id] for a in actions if isinstance(a, Wait))
                due = [
                    e.request.all_gpus for e in waiting if e.request and e.request.begin <= now_s
                ]
                if not due:
                    return
                self._add_gpus(max(max(due), len(self._gpus) // 8, 8))

    def close_to_training(self, gpu: int, closed: bool) -> None:
        """As a watcher would, by reporting an SLO as unattainable."""
        if closed != (gpu in self._closed):
            self._closed ^= {gpu}
            self._gpus[gpu].jobs = _HOPELESS * closed
            self._states = dict(self._states)

    def report(self, jobs: Iterable[tuple[int, JobStatus]]) -> None:
        """As the watchers would, with each job's GPU."""
        for number, gpu in enumerate(self._gpus):
            gpu.jobs = _HOPELESS * (number in self._closed)
        for number, status in jobs:
            self._gpus[number].jobs.append(status)
        self._states = dict(self._states)

    def measured(self, number: int, latency: Latency) -> None:
        """As a watcher would, with the job's run so far."""
        self._history.add_latency(self.requests[number].program, number, latency)
        self._states = dict(self._states)

    def knows(self, job: Job, request: colo.Request) -> bool:
        return job.array_id in self._looked_up or not job.batch

    def of(self, job: Job, request: colo.Request, gpu_model: str) -> Demand:
        program = self.requests[job.array_id].program if job.batch else None
        self._looked_up[job.array_id] = program or job.array_id
        profile = self._history.profile(program) if program else None
        demand = _demand(request.options, profile)
        if program and (slo := request.options.slo):
            return replace(demand, headroom=self._history.headroom(program, slo))
        return demand

    def kind(self, job: Job) -> object:
        return self._looked_up.get(job.array_id, job.array_id)

    def _start(self, bind: Bind) -> list[int]:
        job, binding = bind.job, bind.binding
        running = _changed(job, state="RUNNING", eligible_s=binding.bound_s)
        self._jobs[job.job_id] = PoolJob(running, bind.request, binding)
        self.waiting -= 1
        return [int(node) * (self._node_gpus or 0) + index for node, index in binding.places]

    def _add_gpus(self, more: int) -> None:
        total = len(self._gpus) + more
        size = self._node_gpus or max(total, 1)
        total += -total % size * self._elastic
        for number in range(len(self._gpus), total):
            node, index = divmod(number, size)
            gpu = GpuStatus(
                node=str(node), index=index, uuid="", model="", total_mib=self._gpu_mem_mib
            )
            gpu.swap_mib = self._swap_mib
            self._gpus.append(gpu)
        groups = (self._gpus[first : first + size] for first in range(0, total, size))
        self._states = {gpus[0].node: NodeState(gpus) for gpus in groups}
        self._nodes = [
            Node(
                name,
                "idle",
                *(_PLENTY, _PLENTY, frozenset(), frozenset(range(len(state.gpus)))),
                *(_PLENTY, _PLENTY),
            )
            for name, state in self._states.items()
        ]
