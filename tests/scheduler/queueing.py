"""A pool without Slurm: it builds snapshots for the real scheduler, and plays its actions."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import msgspec

from slurm_colo.config import Settings
from slurm_colo.placement import Demand
from slurm_colo.rpc.messages import GpuStatus
from slurm_colo.scheduler.actions import Bind, Park, Wait
from slurm_colo.scheduler.cycle import Scheduler
from slurm_colo.scheduler.snapshot import DemandUnknownError, NodeState, PoolJob, Snapshot
from slurm_colo.slurm import records
from slurm_colo.slurm.request import Binding, with_binding

NOW_S = 1_800_000_000
_PARKED_S = NOW_S + records.PARKED_S


def job(number, options="mem=60G", waited_s=0, **fields):
    """A parked job."""
    usual = {
        "job_id": str(number),
        "array_id": number,
        "uid": 1000,
        "state": "PENDING",
        "reason": "BeginTime",
        "batch": True,
        "requeue": True,
        "priority": 100,
        "submit_s": NOW_S - waited_s,
        "eligible_s": _PARKED_S,
        "comment": f"colo/1?role=train&util=10&{options}",
        "account": "physics",
        "qos": "normal",
        "partition": "gpu",
    }
    return replace(records.BLANK_JOB, **usual | fields)


def restartable(number, options="", **fields):
    return job(number, f"{options}&consent=1", **fields)


def bound(parked, binding):
    gres = ",".join(f"shard:g{gpu}:{binding.shards}" for gpu in binding.gpus)
    comment = with_binding(parked.comment, binding)
    return replace(parked, comment=comment, gres=gres, eligible_s=binding.bound_s, reason="None")


def running(parked, node, *gpus, shards=75, bound_s=NOW_S, **more):
    binding = Binding(node, gpus, shards, bound_s, "it fits", **more)
    return replace(bound(parked, binding), state="RUNNING", node=node)


def node(name, gpus=4, state="idle", model="a100", free_cpus=64, partition="gpu"):
    numbers, own = frozenset(range(gpus)), frozenset([partition])
    return records.Node(name, state, free_cpus, 2**20, frozenset([model]), numbers, 64, 2**20, own)


def settings(**sections):
    return msgspec.convert(sections, Settings)


def gpu(name, index, **fields):
    return GpuStatus(
        node=name, index=index, uuid=f"{name}-{index}", model="A", total_mib=81920, **fields
    )


class Site:
    """`facts` are further fields of each snapshot."""

    def __init__(self, nodes, jobs, config=None, **facts):
        self.nodes, self.facts = nodes, facts
        self.jobs = {each.job_id: each for each in jobs}
        self.states = {n.name: NodeState([gpu(n.name, i) for i in n.pool_gpus]) for n in nodes}
        self.refuses = lambda job, node: None  # Slurm's reason for not starting it there
        self.unreadable, self.looked_up = set(), set()
        self.cost_s = 0  # of each try
        self.elapsed_s = 0
        self._scheduler = Scheduler(config or settings())

    def submit(self, each):
        self.jobs[each.job_id] = each

    def tick(self, after_s=0):
        self.elapsed_s += after_s
        self._start_jobs()
        jobs = [PoolJob.of(each) for each in self.jobs.values()]
        now_s, uptime_s = NOW_S + self.elapsed_s, 1000 + self.elapsed_s
        snapshot = Snapshot(now_s, uptime_s, jobs, self.nodes, dict(self.states), **self.facts)
        actions = self._scheduler.schedule(snapshot, self, count(0, self.cost_s).__next__)
        by_id = {
            kind: {each.job.job_id: each for each in actions if isinstance(each, kind)}
            for kind in (Bind, Park, Wait)
        }
        for each in by_id[Bind].values():
            job = bound(each.job, each.binding)
            self.submit(replace(job, gres="shard:100") if each.any_gpu else job)
        for each in by_id[Park].values():
            self.submit(replace(each.job, eligible_s=_PARKED_S))
        self._start_jobs()
        return SimpleNamespace(
            actions=actions, placed=by_id[Bind], parked=by_id[Park], waiting=by_id[Wait]
        )

    def did(self, kind, after_s=0):
        return [each for each in self.tick(after_s).actions if isinstance(each, kind)]

    def run(self, seconds):
        for _ in range(seconds // 3):
            self.tick(3)

    def place(self, number):
        """Where it runs."""
        each = self.jobs[str(number)]
        return None if each.pending else (each.node, *sorted(each.pinned_gpus))

    def knows(self, job, request):
        return job.job_id in self.looked_up

    def kind(self, job):
        return job.array_id

    def of(self, job, request, gpu_model):
        if job.job_id in self.unreadable:
            raise DemandUnknownError("scontrol failed")
        self.looked_up.add(job.job_id)
        return Demand.of(request.options)

    def _start_jobs(self):
        for each in list(self.jobs.values()):
            if each.pending and each.eligible_s <= NOW_S + self.elapsed_s and each.binding:
                places = list(self._places(each))
                reasons = [self.refuses(each, name) for name, _ in places]
                if None in reasons:
                    name, gres = places[reasons.index(None)]
                    self.submit(replace(each, state="RUNNING", node=name, gres=gres))
                else:
                    self.submit(replace(each, reason=reasons[0] if reasons else "Resources"))

    def _places(self, job):
        if job.binding.node != records.ANY_NODE:
            yield job.binding.node, job.gres
            return
        for each in self.nodes:
            tenants = [other.pinned_gpus for other in self.jobs.values() if other.node == each.name]
            free = each.pool_gpus.difference(*tenants)
            if free and free >= job.pinned_gpus:
                yield each.name, job.gres if job.pinned_gpus else f"shard:g{min(free)}:100"
