"""A pool without Slurm, in which the real binder places jobs."""

import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec

from slurm_colo.config import Settings
from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.rpc.messages import GpuStatus
from slurm_colo.scheduler import order
from slurm_colo.scheduler import quotas as limits
from slurm_colo.scheduler.cycle import Binder
from slurm_colo.slurm import records
from slurm_colo.slurm.request import Binding, read_request, with_binding

NOW_S = int(time.time())
_BLANK = records.read_job(dict.fromkeys(records.JOB_FIELDS, "") | {"JobID": "0", "UserID": "0"})


def job(number, options="mem=60G", waited_s=0, **fields):
    """A parked job."""
    usual = {
        "job_id": str(number),
        "array_id": number,
        "uid": 1000,
        "state": "PENDING",
        "priority": 100,
        "submit_s": NOW_S - waited_s,
        "eligible_s": NOW_S + records.PARKED_S,
        "comment": f"colo/1?role=train&util=10&{options}",
        "account": "physics",
        "qos": "normal",
    }
    return replace(_BLANK, **usual | fields)


def ready(*jobs):
    return [(each, read_request(each.comment)) for each in jobs]


def running(parked, node, *gpus, shards=75):
    comment = with_binding(parked.comment, Binding(node, gpus, shards, NOW_S, "it fits"))
    return replace(parked, state="RUNNING", comment=comment)


def node(name, gpus=4, state="idle", model="a100"):
    return records.Node(name, state, 64, 2**20, frozenset([model]), frozenset(range(gpus)))


def settings(**fairness):
    return msgspec.convert({"fairness": fairness}, Settings)


def configure(monkeypatch, **config):
    for module in order, limits:
        monkeypatch.setattr(module, "read_config", lambda: config)


class Site:
    def __init__(self, nodes, jobs, **fairness):
        self.jobs = {each.job_id: each for each in jobs}
        cluster = SimpleNamespace(
            jobs=lambda _: list(self.jobs.values()), nodes=lambda _: nodes, hosts=None
        )
        cluster.bind = self._bind
        demands = Demands(cluster, None, 300, Problems())
        self._binder = Binder(settings(**fairness), cluster, demands)
        self._states = {
            each.name: NodeState([_gpu(each.name, n) for n in each.pool_gpus], {}, [], 0)
            for each in nodes
        }

    def submit(self, each):
        self.jobs[each.job_id] = each

    def tick(self, asked=None):
        """By default every job is tried, however slow the machine is."""
        asked = asked or {each.array_id for each in self.jobs.values()}
        return self._binder.tick(self._states, asked)

    def place(self, number):
        binding = self.jobs[str(number)].binding
        return binding and (binding.node, *binding.gpus)

    def _bind(self, parked, request, binding, first):
        self.submit(running(parked, binding.node, *binding.gpus, shards=binding.shards))


def _gpu(name, index):
    return GpuStatus(node=name, index=index, uuid=f"{name}-{index}", model="A", total_mib=81920)
