import json

import numpy as np
import pytest
from click.testing import CliRunner
from placement.placing import GIB

from slurm_colo.cli.main import main
from slurm_colo.config import PlacementSettings
from slurm_colo.model import Options
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.workload import Job, Program, Request, Trace, Workload


def job(name, loads, gib, minute=0, gpus=1, **options):
    request = Request("1", Program(name), 60 * minute, gpus, Options(**options))
    return Job(request, Trace(np.array(loads, float), np.full(len(loads), float(gib * GIB))))


def play(jobs, swap_gib=80):
    cluster = Cluster(80 * GIB, memory="learned", preload=True, swap_mib=swap_gib * GIB)
    return replay(Workload(60.0, jobs, []), PlacementSettings("joint"), cluster)


@pytest.mark.parametrize("gpus", [1, 2])
def test_an_idle_job_lends_its_gpu_and_the_borrower_waits_while_it_wakes(gpus):
    server = job("server", [0] * 100 + [1] * 20 + [0] * 100, 70, gpus=gpus)
    outcome = play([server, job("trainer", [0.9] * 60, 60, minute=60)])
    assert outcome.peak_gpus == gpus
    assert outcome.swapped.all()
    assert not (outcome.failed.any() or outcome.restarted.any())
    assert outcome.slowed.tolist() == [False, True]
    # It waits for the burst, and then until it is far enough behind to be given turns.
    assert 20 < 60 * (outcome.slowdown[1] - 1) < 30


@pytest.mark.parametrize(("swap_gib", "options"), [(0, {}), (8, {}), (80, {"swap": False})])
def test_nothing_is_lent_that_could_not_be_swapped(swap_gib, options):
    jobs = [job("server", [0] * 200, 70, **options), job("trainer", [0.9] * 60, 60, minute=60)]
    outcome = play(jobs, swap_gib)
    assert outcome.peak_gpus == 2
    assert not outcome.swapped.any()


def test_the_replay_cannot_know_that_a_job_will_fall_idle():
    jobs = [job("server", [0.1] * 60 + [0] * 200, 70), job("trainer", [0.5] * 60, 60, minute=62)]
    assert play(jobs).peak_gpus == 2


@pytest.mark.parametrize("seed", range(8))
def test_every_job_ends_whatever_wakes_and_grows(seed):
    random, jobs = np.random.default_rng(seed), []
    for number in range(20):
        loads = random.choice([0, 0, 0, 0.9], 6).repeat(15)
        sizes_mib = random.uniform(2, 70, 3).repeat(30) * GIB
        request = Request("1", Program(str(number)), 600 * number, 1 + number % 2, Options())
        jobs.append(Job(request, Trace(loads, sizes_mib)))
    outcome = play(jobs)
    assert outcome.swapped.any()
    assert not (outcome.failed.any() or outcome.restarted.any())


def test_the_option(tmp_path):
    (tmp_path / "jobs.csv").write_text(
        "job_id,user,name,submit_s,gpus,gpu_mem_mib,run,args\n"
        "1,ann,a,0,1,70000,a,x\n2,bob,b,3600,1,60000,b,x\n"
    )
    runs = [f"a,{60 * n},0,70000\n" for n in range(200)]
    runs += [f"b,{60 * n},90,60000\n" for n in range(60)]
    (tmp_path / "runs.csv").write_text("run,time_s,gpu_util_pct,gpu_mem_mib\n" + "".join(runs))

    def swapped_pct(*options):
        result = CliRunner().invoke(main, ["plan", str(tmp_path), "--json", *options])
        assert result.exit_code == 0, result.output
        policies = json.loads(result.stdout)["policies"]
        return [policies[name]["swapped_pct"] for name in ("shards", "joint")]

    assert swapped_pct("--swap", "80G") == [0, 50]
    assert swapped_pct() == [0, 0]


def test_a_job_that_grows_to_fill_the_gpu_has_the_rest_on_the_host():
    owner = job("owner", [0] * 100, 46)
    owner.trace.memory_mib[70:] = 80 * GIB
    outcome = play([owner, job("trainer", [0.9] * 60, 63, minute=60)])
    assert outcome.peak_gpus == 1
    assert outcome.swapped.all()
    assert not (outcome.failed.any() or outcome.slowed.any())
