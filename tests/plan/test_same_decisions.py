"""The replay decides as the dispatcher and the watchers do, given the same jobs."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import pytest
from scheduler.queueing import bound, gpu, job, node, settings

from slurm_colo.daemon.problems import Problems
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.history import History
from slurm_colo.guard import Cancel, Evict, GpuView, Guard, JobView, NodeSnapshot, Phase, Starved
from slurm_colo.guard.cycle import duties
from slurm_colo.guard.loads import own_load_pct
from slurm_colo.guard.setbacks import after_requeue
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
from slurm_colo.slurm.request import Binding, with_binding

STEP_S, GIB, NODES, NODE_GPUS = 300, 1024, 2, 2
SIZE_MIB = 80 * GIB


def workload(seed, size):
    """Loads change from step to step, and some jobs grow or get busy long after they start."""
    random, jobs = np.random.default_rng(seed), []
    for number in range(size):
        name, arguments, steps = random.integers(3), random.integers(3), random.integers(2, 14)
        late = np.arange(steps) >= random.integers(1, 40)
        loads = np.where(late, 0.97, (5 + 13 * name + random.integers(0, 30, steps)) / 100)
        size_gib = 3 + 6 * name + 2 * arguments + random.integers(3)
        sizes_mib = GIB * (size_gib + random.integers(50) * late).astype(float)
        request = Request(
            str(number),
            Program(f"p{name}", f"a{arguments}"),
            submit_s=number // 2 * STEP_S,
            gpus=int(random.choice([1, 1, 2])),
            options=Options(mem_mib=int(sizes_mib.max())),
        )
        jobs.append(Job(request, Trace(loads, sizes_mib)))
    return Workload(STEP_S, jobs, [])


@dataclass
class Started:
    at_s: int
    gpus: list
    binding: Binding
    position: float = 0.0
    held_mib: float = 0.0
    peak_mib: int = 0
    room_mib: int | None = None
    samples: list = field(default_factory=list)


class Site:
    """The real scheduler, store and guard around a plain simulation, job by job and GPU by GPU."""

    def __init__(self, jobs, requests, config):
        self.jobs, self.requests, self.config = jobs, requests, config
        self.history = History(config.history, Problems())
        self.demands = Demands(self, self.history, config.history.min_run_s)
        self.scheduler = Scheduler(config)
        self.nodes = [node(str(number), NODE_GPUS) for number in range(NODES)]
        self.listed, self.running, self.placed = {}, {}, {}
        self.seen = Counter()  # the guard's actions, by kind

    def identity(self, listed, *_):
        return Identity.of(self._key(listed.array_id))

    def play(self):
        for now_s in range(0, 1000 * STEP_S, STEP_S):
            for number, request in enumerate(self.requests):
                if request.submit_s == now_s:
                    self._submit(number)
            self._tick(now_s)
            self._run(now_s)
            if len(self.placed) == len(self.jobs) and not self.listed:
                return [self.placed[number] for number in range(len(self.jobs))]
        raise AssertionError("some job never started")

    def _key(self, number):
        return ProfileKey(0, *self.requests[number].program, "A")

    def _submit(self, number, last=None, begin_s=0):
        request = self.requests[number]
        comment = f"colo/1?role=train&gpus={request.gpus}&consent={request.restartable:d}"
        comment += f"&begin={begin_s}" + f"&mem={request.options.mem_mib}M" * bool(
            request.options.mem_mib
        )
        comment = with_binding(comment, last) if last else comment
        self.listed[number] = job(
            number, comment=comment, submit_s=request.submit_s, eligible_s=2 * PARKED_S
        )

    def _tick(self, now_s):
        states = {
            each.name: NodeState([gpu(each.name, n) for n in range(NODE_GPUS)], {})
            for each in self.nodes
        }
        for number in self.running:
            states[self.listed[number].node].runs[str(number)] = self._so_far(number)
        jobs = [PoolJob.of(each) for each in self.listed.values()]
        snapshot = Snapshot(now_s, 1000 + now_s, jobs, self.nodes, states)
        self.demands.refresh(snapshot)
        for action in self.scheduler.schedule(snapshot, self.demands, count(0, TRY_S).__next__):
            if isinstance(action, Bind):
                number, binding = action.job.array_id, action.binding
                started = replace(bound(action.job, binding), state="RUNNING", node=binding.node)
                gpus = [int(binding.node) * NODE_GPUS + n for n in binding.gpus]
                self.listed[number], self.placed[number] = started, (now_s, gpus)
                self.running[number] = Started(now_s, gpus, binding)

    def _run(self, now_s):
        running = self.running
        loads = {n: self.jobs[n].trace.load[int(run.position)] for n, run in running.items()}
        sizes = {n: self.jobs[n].trace.memory_mib[int(run.position)] for n, run in running.items()}
        on = [[n for n in running if each in running[n].gpus] for each in range(NODES * NODE_GPUS)]
        totals = [sum(loads[n] for n in tenants) for tenants in on]
        dead = {n for n, run in running.items() if 0 < run.binding.limit_mib < sizes[n]}
        for tenants in on:
            while sum(sizes[n] for n in tenants if n not in dead) > SIZE_MIB:
                alive = (n for n in tenants if n not in dead)
                dead.add(
                    max(alive, key=lambda n: (sizes[n] - running[n].held_mib, running[n].at_s))
                )
        for number in running.keys() - dead:
            running[number].held_mib = sizes[number]
        views = [
            GpuView(
                str(at),
                SIZE_MIB,
                100 * min(total, 1),
                [self._view(n, loads[n] / max(total, 1), n in dead, now_s) for n in on[at]],
            )
            for at, total in enumerate(totals)
        ]
        actions = Guard(self.config.control.evict_after_s).step(NodeSnapshot(now_s, views))
        self.seen.update(getattr(each, "cause", type(each).__name__) for each in actions)
        held = duties(actions)
        for number, run in list(running.items()):
            share = np.mean([loads[number] / max(totals[at], 1) for at in run.gpus])
            busiest_pct = round(100 * min(max(totals[at] for at in run.gpus), 1))
            alone = all(len(on[at]) == 1 for at in run.gpus)
            known = own_load_pct(round(100 * share), busiest_pct, alone=alone) is not None
            run.samples.append(
                round(100 * float(share), 2) if known and number not in held else None
            )
            run.peak_mib = max(run.peak_mib, int(run.held_mib))
            run.position += min(_speed(number, on[at], loads, held) for at in run.gpus)
            self._end(number, [a for a in actions if a.job_id == number], number in dead, now_s)

    def _view(self, number, share, ran_out, now_s):
        run, request = self.running[number], self.requests[number]
        return JobView(
            *(number, run.at_s, Phase.RUNNING, request.restartable),
            setbacks=run.binding.setbacks,
            memory_mib=run.held_mib,
            reserved_mib=request.options.mem_mib or run.binding.limit_mib or run.binding.mem_mib,
            declared=bool(request.options.mem_mib),
            borrows=run.binding.limit_mib > 0,
            ran_out=ran_out,
            placed_load=run.binding.util_pct / 100,
            share=share,
            done_s=run.position * STEP_S,
            lost_s=now_s - run.at_s - run.position * STEP_S,
        )

    def _end(self, number, actions, dead, now_s):
        run, kinds = self.running[number], {type(each): each for each in reversed(actions)}
        done = run.position >= self.jobs[number].trace.load.size and not dead
        if not (done or dead or kinds.keys() & {Evict, Cancel}):
            return
        if Starved in kinds or Cancel in kinds:
            run.room_mib = kinds[Starved].room_mib if Starved in kinds else run.peak_mib
        assert asyncio.run(self.history.add([self._so_far(number)]))
        del self.running[number], self.listed[number]
        if (eviction := kinds.get(Evict)) and not done:
            last = after_requeue(run.binding, eviction.cause, eviction.why, 0)
            self._submit(number, last, now_s + 2 * STEP_S)

    def _so_far(self, number):
        run = self.running[number]
        return Run(
            *(f"{number}-{run.at_s}", self._key(number), run.at_s, len(run.samples) * STEP_S),
            *(STEP_S, list(run.samples), run.peak_mib),
            job_id=str(number),
            out_of_memory_mib=run.room_mib,
        )


def _speed(number, tenants, loads, held):
    duty = min(held.get(each, 1) for each in tenants)
    rest = sum(loads[each] for each in tenants if each not in held)
    together = duty * (1 / max(sum(loads[each] for each in tenants), 1))
    return together + (1 - duty) * (1 / max(rest, 1)) * (number not in held)


@pytest.mark.parametrize("order", ["priority", "finish-time-fair"])
@pytest.mark.parametrize("policy", ["joint", "mean"])
@pytest.mark.parametrize("memory", ["declared", "learned"])
def test_the_same_jobs_start_at_the_same_times_on_the_same_gpus(tmp_path, order, policy, memory):
    seen = Counter()
    for seed in range(3):
        config = settings(
            slurm={"partition": "colo", "lend": True},
            history={"path": str(tmp_path / f"{seed}.db")},
            fairness={"order": order},
            placement={"policy": policy},
        )
        jobs = workload(seed, 60)
        cluster = Cluster(
            *(SIZE_MIB, NODES * NODE_GPUS),
            node_gpus=NODE_GPUS,
            memory=memory,
            fairness=config.fairness,
            requeue_pct=70,
        )
        outcome = engine.replay(jobs, config.placement, cluster)
        told = [cluster.as_told(n, e.request, config.placement) for n, e in enumerate(jobs.jobs)]
        site = Site(jobs.jobs, told, config)
        assert list(zip(outcome.start_s.tolist(), outcome.gpus, strict=True)) == site.play()
        assert outcome.shared.any() and outcome.wait_s.any()
        seen += site.seen
    assert seen["Hold"] and seen["memory" if memory == "learned" else "slowdown"]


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
