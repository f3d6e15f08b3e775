from dataclasses import replace

import numpy as np
import pytest
from placement.placing import GIB, run

from colo_bench import placement as bench
from slurm_colo.config import PlacementSettings
from slurm_colo.config.placement import POLICY_NAMES
from slurm_colo.model import ColoError, Options, ProfileKey
from slurm_colo.plan import interference
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.recorded import from_runs
from slurm_colo.plan.workload import Job, Program, Request, Trace, Workload

SYNTHETIC = bench.synthetic(jobs=60)


def job(load, steps=40, submit_s=0, gpus=1, name="a", mem_gib=4):
    request = Request("1", Program(name), submit_s, gpus, Options(mem_mib=mem_gib * GIB))
    return Job(request, Trace(np.full(steps, float(load))))


def play(jobs, known=None, policy="joint", **cluster):
    history = [(Program(name), Trace(np.full(40, load))) for name, load in (known or {}).items()]
    workload = Workload(15.0, jobs, history)
    return replay(workload, PlacementSettings(policy), Cluster(80 * GIB, **cluster))


def test_jobs_that_lied_slow_each_other_and_are_late():
    outcome = play([job(1), job(1)], known={"a": 0.1})
    assert outcome.slowdown.tolist() == [2, 2]
    assert (outcome.peak_gpus, outcome.late_pct) == (1, 100)
    assert outcome.gpu_hours == pytest.approx(80 * 15 / 3600)


def test_history_is_learned_only_from_runs_that_have_ended():
    outcome = play([job(0.4), job(0.4), job(0.4, submit_s=1e9), job(0.4, submit_s=1e9)])
    assert outcome.gpus == [[0], [1], [0], [0]]
    assert outcome.gpu_hours == pytest.approx(3 * 40 * 15 / 3600)


def test_a_fixed_cluster_makes_jobs_wait_and_lets_small_ones_pass():
    jobs = [job(0.9), job(0.9), job(0.05, steps=4, name="b")]
    outcome = play(jobs, known={"a": 0.9, "b": 0.05}, gpus=1)
    assert outcome.wait_s.tolist() == [0, 600, 0]
    assert outcome.late.tolist() == [False, True, False]


def test_a_job_of_several_gpus_keeps_the_pace_of_the_slowest():
    outcome = play([job(1, gpus=3), job(1, steps=400)], known={"a": 0.1})
    assert sorted(outcome.gpus[0]) == [0, 1, 2]
    assert outcome.slowdown[0] == 2
    with pytest.raises(ColoError, match="raise --gpus"):
        play([job(1, gpus=3)], gpus=2)


def test_the_bound_is_the_larger_of_work_and_memory():
    assert Workload(15, [job(0.5, 240, gpus=2)], []).bound_gpu_hours(80 * GIB) == 1
    assert Workload(15, [job(0.5, 240, mem_gib=60)], []).bound_gpu_hours(80 * GIB) == 0.75


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_no_policy_looks_ahead(policy):
    """Whatever the runs do after some moment, the decisions up to it stay the same."""
    cut = 40
    cut_s = SYNTHETIC.jobs[cut].request.submit_s

    def rewritten(each):
        seen = max(int((cut_s - each.request.submit_s) / 15) + 2, 0)
        if seen >= each.trace.load.size and each.request.submit_s < cut_s:
            return each
        return Job(each.request, Trace(np.append(each.trace.load[:seen], np.ones(30))))

    other = replace(SYNTHETIC, jobs=[rewritten(each) for each in SYNTHETIC.jobs])
    one, two = (replay(w, PlacementSettings(policy), Cluster(80 * GIB)) for w in (SYNTHETIC, other))
    assert one.gpus[: cut + 1] == two.gpus[: cut + 1]
    assert one.gpu_hours != two.gpu_hours


def test_the_loop_agrees_with_a_plain_simulation_of_its_placements():
    """Under shards, where nobody is held."""
    outcome = replay(SYNTHETIC, PlacementSettings("shards"), Cluster(80 * GIB))
    position, gpu_steps, step = dict.fromkeys(range(len(SYNTHETIC.jobs)), 0.0), 0, 0
    while position:
        on_gpu = {}
        for number in position:
            if outcome.start_s[number] <= step * 15:
                on_gpu.setdefault(outcome.gpus[number][0], {})[number] = SYNTHETIC.jobs[number]
        for jobs in on_gpu.values():
            assert sum(each.request.options.mem_mib for each in jobs.values()) <= 80 * GIB
            total = sum(each.trace.load[int(position[n])] for n, each in jobs.items())
            for number, each in jobs.items():
                position[number] += min(1, 1 / total)
                if position[number] >= each.trace.load.size:
                    del position[number]
        gpu_steps, step = gpu_steps + len(on_gpu), step + 1
    assert outcome.gpu_hours == pytest.approx(gpu_steps * 15 / 3600)
    assert outcome.shared.any()


def test_measured_interference_slows_jobs_that_fit_but_not_one_alone():
    speed = interference.lucid_lower_quartile
    assert play([job(0.9)], speed=speed).slowdown.tolist() == [1]
    assert play([job(0.45), job(0.45)], known={"a": 0.45}, speed=speed).slowdown[0] == 1.1


def test_shifting_changes_only_the_policies_that_use_correlation():
    def placed(policy, **cluster):
        return replay(SYNTHETIC, PlacementSettings(policy), Cluster(80 * GIB, **cluster)).gpus

    assert placed("mean") == placed("mean", shift_seed=1)
    assert placed("corrgpu") != placed("corrgpu", shift_seed=1)


@pytest.mark.parametrize(("preload", "later"), [(False, [[0], [0]]), (True, [[0], [1]])])
def test_only_the_preload_learns_loads_on_a_saturated_gpu(preload, later):
    jobs = [job(1), job(1), job(1, submit_s=1e5), job(1, submit_s=1e5)]
    assert play(jobs, known={"a": 0.1}, preload=preload).gpus[2:] == later


@pytest.mark.parametrize(("preload", "restarted"), [(False, [True, False]), (True, [False, True])])
def test_an_owner_loses_the_race_for_its_memory_only_without_the_preload(preload, restarted):
    owner, borrower = job(0.1, 100, mem_gib=70), job(0.1, 100, 600, name="b", mem_gib=20)
    sizes_mib = np.where(np.arange(100) < 60, GIB, 70.0 * GIB)
    jobs = [Job(owner.request, Trace(owner.trace.load, sizes_mib)), borrower]
    outcome = play(jobs, memory="learned", requeue_pct=100, preload=preload)
    assert outcome.restarted.tolist() == restarted


def test_a_job_that_fails_of_a_guess_gets_a_whole_gpu_the_next_time():
    small, large = (job(0.1, submit_s=at, mem_gib=gib) for at, gib in ((0, 10), (1000, 75)))
    later = [job(0.1, submit_s=5000, mem_gib=gib) for gib in (75, 10)]
    outcome = play([small, job(0.1, submit_s=1000, mem_gib=10), large, *later], memory="learned")
    assert outcome.failed.tolist() == [False, False, True, False, False]
    assert not outcome.shared[3:].any() and not outcome.restarted.any()


def test_recorded_runs_become_jobs():
    other = ProfileKey(7, "other.sh")
    runs = [
        run([70] * 40, started_s=1000, job_id="5", gpus=2),
        run([40] * 10 + [None] * 10, interval_s=30, started_s=9000, job_id="5", peak_mem_mib=None),
        run([None] * 4, started_s=9500, job_id="6", key=ProfileKey(1000, "unmeasured.sh")),
        run([10] * 40, source="import", key=other),
    ]
    workload = from_runs(runs, 80 * GIB, origin_s=1000)
    assert [(j.request.gpus, j.request.submit_s) for j in workload.jobs] == [
        (2, 0),
        (1, 8000),
        (1, 8500),
    ]
    assert [j.trace.load.size for j in workload.jobs] == [40, 40, 4]
    assert [j.trace.load.mean() for j in workload.jobs] == pytest.approx([0.7, 0.4, 1])
    assert workload.jobs[1].request.options.mem_mib is None
    assert [program.name for program, _ in workload.history] == ["7 other.sh"]
    with pytest.raises(ColoError, match="no job"):
        from_runs(runs[-1:], 80 * GIB)
    assert "--gpu-mem" in from_runs(runs, GIB).notes[0]


def test_the_benchmarks_parts_run_at_a_small_size():
    tiny = replace(
        SYNTHETIC, jobs=[Job(j.request, Trace(j.trace.load[:30])) for j in SYNTHETIC.jobs[:12]]
    )
    for part in bench.policies, bench.guards, bench.mixes:
        assert all(row["times_bound"] >= 0.99 for row in part(tiny))
    assert len(list(bench.decisions(tiny, gpus=20, count=5))) == len(POLICY_NAMES) + 1
    assert next(bench.scale(tiny, jobs=200, gpus=20))["peak_gpus"] >= 20
    assert next(bench.optimum(tiny))["optimum"] <= 8
