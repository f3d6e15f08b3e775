"""The replay decides as the dispatcher does, given the same jobs and what became of them."""

import asyncio
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from scheduler.queueing import bound, gpu, job, node, settings

from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history import History
from slurm_colo.model import Options, ProfileKey, Role, Run, Slo
from slurm_colo.plan import engine
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.slurm import TRY_S
from slurm_colo.plan.workload import Job, Program, Request, Service, Trace, Workload
from slurm_colo.scheduler.actions import Bind
from slurm_colo.scheduler.cycle import Scheduler
from slurm_colo.scheduler.snapshot import NodeState, PoolJob, Snapshot
from slurm_colo.slurm.identity import Identity
from slurm_colo.slurm.records import PARKED_S

STEP_S, GIB, NODES, NODE_GPUS = 300, 1024, 2, 2


def workload(seed, size):
    """No job slows another or outgrows its room, so what each does follows from its start."""
    random, jobs = np.random.default_rng(seed), []
    for number in range(size):
        name, arguments = random.integers(2), random.integers(2)
        size_mib = int(GIB * (2 + 10 * name + 4 * arguments + random.integers(4)))
        steps, load = random.integers(1, 9), (1 + name + random.integers(3)) / 16
        declared = Options(mem_mib=size_mib)
        request = Request(
            str(number),
            Program(f"p{name}", f"a{arguments}"),
            submit_s=number // 2 * STEP_S,
            gpus=int(random.choice([1, 1, 2])),
            options=declared,
        )
        jobs.append(Job(request, Trace(np.full(steps, load), np.full(steps, float(size_mib)))))
    return Workload(STEP_S, jobs, [])


class Dispatcher:
    """The real scheduler, demands and store, fed with records and runs as Slurm and watchers do."""

    def __init__(self, jobs, config, learned):
        self.jobs, self.learned = jobs, learned
        self.history = History(config.history, Problems())
        self.demands = Demands(self, self.history, config.history.min_run_s)
        self.scheduler = Scheduler(config)
        self.nodes = [node(str(number), NODE_GPUS) for number in range(NODES)]
        self.listed, self.samples, self.placed = {}, {}, {}

    def profile_key(self, listed, *_):
        return ProfileKey(0, *self.jobs[listed.array_id].request.program, "A")

    def identity(self, listed, *_):
        return Identity.of(self.profile_key(listed))

    def play(self):
        for step in range(1000):
            for number, each in enumerate(self.jobs):
                if each.request.submit_s == step * STEP_S:
                    self._submit(number, each.request)
            self._tick(step * STEP_S)
            self._run()
            if len(self.placed) == len(self.jobs):
                return [self.placed[number] for number in range(len(self.jobs))]
        raise AssertionError("some job never started")

    def _submit(self, number, request):
        memory = "" if self.learned else f"&mem={request.options.mem_mib}M"
        self.listed[number] = job(
            number,
            comment=f"colo/1?role=train&gpus={request.gpus}{memory}",
            submit_s=request.submit_s,
            eligible_s=2 * PARKED_S,
        )

    def _tick(self, now_s):
        states = {
            each.name: NodeState([gpu(each.name, n) for n in range(NODE_GPUS)], {})
            for each in self.nodes
        }
        for number in self.samples:
            states[self.listed[number].node].runs[str(number)] = self._so_far(number)
        jobs = [PoolJob.of(each) for each in self.listed.values()]
        snapshot = Snapshot(now_s, 1000 + now_s, jobs, self.nodes, states)
        self.demands.refresh(snapshot)
        for action in self.scheduler.schedule(snapshot, self.demands, count(0, TRY_S).__next__):
            if isinstance(action, Bind):
                number, binding = action.job.array_id, action.binding
                started = replace(bound(action.job, binding), state="RUNNING", node=binding.node)
                self.listed[number], self.samples[number] = started, []
                self.placed[number] = (
                    now_s,
                    [int(binding.node) * NODE_GPUS + n for n in binding.gpus],
                )

    def _run(self):
        running = {number: set(self.placed[number][1]) for number in self.samples}
        for number, gpus in running.items():
            alone = not any(gpus & theirs for other, theirs in running.items() if other != number)
            load_pct = 100 * float(self.jobs[number].trace.load[0])
            self.samples[number].append(load_pct if alone or not self.learned else None)
        for number in running:
            if len(self.samples[number]) == self.jobs[number].trace.load.size:
                assert asyncio.run(self.history.add([self._so_far(number)]))
                del self.samples[number], self.listed[number]

    def _so_far(self, number):
        samples, peak_mib = self.samples[number], self.jobs[number].request.options.mem_mib
        return Run(
            str(number),
            self.profile_key(self.listed[number]),
            *(self.placed[number][0], len(samples) * STEP_S, STEP_S, list(samples)),
            peak_mib if self.learned else None,
            job_id=str(number),
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("order", ["priority", "finish-time-fair"])
@pytest.mark.parametrize("memory", ["declared", "learned"])
def test_the_same_jobs_start_at_the_same_times_on_the_same_gpus(tmp_path, seed, order, memory):
    config = settings(
        slurm={"partition": "colo", "lend": True},
        history={"path": str(tmp_path / "history.db")},
        fairness={"order": order},
        placement={"policy": "mean", "q_pct": 50},
    )
    jobs = workload(seed, 60)
    cluster = Cluster(
        80 * GIB, NODES * NODE_GPUS, node_gpus=NODE_GPUS, memory=memory, fairness=config.fairness
    )
    outcome = engine.replay(jobs, config.placement, cluster)
    assert outcome.shared.any() and outcome.wait_s.any() and not outcome.restarted.any()
    live = Dispatcher(jobs.jobs, config, memory == "learned").play()
    assert list(zip(outcome.start_s.tolist(), outcome.gpus, strict=True)) == live


def test_a_trainer_of_two_gpus_does_not_join_two_servers():
    def one(number, gpus, load, service=None, **options):
        request = Request(
            str(number), Program("p"), 0, gpus, Options(mem_mib=GIB, util_pct=100 * load, **options)
        )
        return Job(request, Trace(np.full(4, load)), service)

    serves = {"service": Service(40, 7.5), "role": Role.INFER, "slo": Slo(900, 99)}
    jobs = [one(0, 1, 0.3, **serves), one(1, 1, 0.3, **serves), one(2, 2, 0.5)]
    outcome = engine.replay(Workload(15, jobs, []), settings().placement, Cluster(80 * GIB, 2))
    assert outcome.wait_s.tolist() == [0, 0, 60]
