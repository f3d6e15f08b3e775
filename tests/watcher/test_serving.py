"""What the watcher learns of a service's latency, and when it parts two servers."""

from types import SimpleNamespace as Fake

import pytest

from slurm_colo.guard import JobView
from slurm_colo.guard.servers import part
from slurm_colo.model import Latency, Slo, SloStatus
from slurm_colo.slo.latency import Tally
from slurm_colo.watcher.observe import latencies as serving

SLO = Slo(100, 50)


def server(raw_id, slo=None, seen_pct=()):
    record = Fake(
        request=Fake(options=Fake(slo=slo)),
        usage=Fake(recording=Fake(util_pct=seen_pct, interval_s=15), latencies=[]),
    )
    place = {"uuids": ("GPU",), "gpu": Fake(uuid="GPU"), "gpu_pids": {raw_id}, "placed_load": 0.02}
    return Fake(raw_id=raw_id, record=record, serves=True, **place)


class Node:
    """The roster, the sampler and the keeper, around job 1."""

    def __init__(self):
        self.jobs, self.now_s = {1: server(1, SLO, [0, 0, 20, 20, None])}, 0
        self.services = None

    def run(self, seconds, latency_ms, gpu_pct):
        self.services = self.services or serving.LatencyLog(self, self, self)
        self.latency_ms, self.readings = latency_ms, {"GPU": Fake(util_pct=gpu_pct)}
        for _ in range(seconds):
            self.now_s += 1
            self.services.check()
        views = [
            JobView(number, number, restartable=True, serves=True, slo=self.services.view(each))
            for number, each in self.jobs.items()
        ]
        return [action.job_id for action in part(views, patience_s=20)]

    def take_latencies(self, job_id):
        tally = Tally(SLO)
        tally.add(self.latency_ms, 10)
        return tally

    def slo(self, job_id):
        return SloStatus(
            "", 100, "unattainable" if self.latency_ms > 100 else "met", self.latency_ms
        )

    def ever_on_time(self, job_id):
        return False


@pytest.fixture
def node(monkeypatch):
    node = Node()
    monkeypatch.setattr(serving, "time", Fake(monotonic=lambda: node.now_s))
    return node


def test_a_newcomer_that_breaks_an_slo_is_recorded_and_moved(node):
    assert node.run(10, 50, gpu_pct=20) == []
    node.jobs[2] = server(2, seen_pct=[0, 0, 0, None])
    assert node.run(15, 200, gpu_pct=80) == []
    assert node.run(10, 200, gpu_pct=80) == [2]
    assert node.jobs[1].record.usage.latencies == [
        Latency("p50", pytest.approx(50, rel=0.01), 20, 0, False),
        Latency("p50", pytest.approx(200, rel=0.01), 20, 60, False),
    ]


def test_an_slo_that_was_missed_alone_moves_nobody(node):
    node.run(10, 200, gpu_pct=20)
    node.jobs[2] = server(2)
    assert node.run(60, 300, gpu_pct=80) == []


def test_a_long_run_keeps_its_first_latency_and_its_latest(node):
    for number in range(2, 40):
        node.run(10, number, gpu_pct=50)
        node.jobs = {1: node.jobs[1], number: server(number)}
    latencies = [round(each.latency_ms) for each in node.jobs[1].record.usage.latencies]
    assert latencies == [2, *range(25, 40)]
