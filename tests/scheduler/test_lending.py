"""Who owns, who borrows, and who must not."""

from dataclasses import replace

import pytest
from placement.placing import GIB, run
from scheduler.queueing import NOW_S, Site, bound, gpu, job, node, restartable, running, settings

from slurm_colo.model import Options
from slurm_colo.placement import Demand, build_profile
from slurm_colo.rpc.messages import JobStatus
from slurm_colo.scheduler.needs import adapted
from slurm_colo.scheduler.snapshot import NodeState
from slurm_colo.slurm.request import Binding, read_request

LENDING = settings(slurm={"lend": True})
PRELOADING = settings(slurm={"lend": True}, watcher={"preload": True})
PRELOADED = {"config": PRELOADING, "preload": True}


def beside(
    tenant, newcomer, *, used_gib=4, samples=40, shards=92, gpus=1, config=LENDING, preload=False
):
    """The newcomer's binding, if it gets one. The tenant holds a whole GPU's shards."""
    nodes = [node("n1", gpus)]
    site = Site(nodes, [running(tenant, "n1", 0, shards=shards), newcomer], config)
    so_far = {"1": run([10] * samples, peak_mem_mib=used_gib * GIB)}
    site.states["n1"] = NodeState([gpu("n1", index) for index in range(gpus)], so_far)
    site.states["n1"].gpus[0].jobs = [JobStatus(job_id="1", uid=1000, preload=preload)]
    placed = site.tick().placed
    return placed["2"].binding if placed else None


def test_a_job_of_unknown_size_borrows_what_an_observed_job_leaves():
    binding = beside(restartable(1), restartable(2), used_gib=10)
    assert (binding.limit_mib, binding.shards) == (68 * GIB, 1)


@pytest.mark.parametrize(
    ("tenant", "newcomer", "facts"),
    [
        (restartable(1), restartable(2), {"samples": 19}),
        (restartable(1), restartable(2), {"used_gib": 30}),
        (restartable(1), restartable(2), {"shards": 100}),
        (restartable(1), restartable(2), {"config": settings(slurm={"lend": False})}),
        (restartable(1), job(2, ""), {}),
        (restartable(1), restartable(2, requeue=False), {}),
        (restartable(1), restartable(2, "mem=8G", batch=False), {}),
        (restartable(1), restartable(2, "mps=no"), {}),
        (restartable(1), restartable(2, "mem=8G&role=infer"), {}),
        (restartable(1, "mem=80G"), restartable(2, "mem=8G"), {}),
        (job(1, ""), restartable(2, "mem=8G"), {}),
        (job(1, ""), restartable(2, "mem=8G"), {"config": PRELOADING}),
        (restartable(1, requeue=False), restartable(2, "mem=8G"), {}),
        (job(1, "mem=80G&role=infer"), restartable(2, "mem=8G"), PRELOADED),
        (job(1, ""), job(2, "mem=8G"), PRELOADED),
    ],
)
def test_when_nothing_is_lent(tenant, newcomer, facts):
    assert beside(tenant, newcomer, **facts) is None


def test_a_gpu_is_billed_once_however_much_of_it_is_lent():
    site, seen = Site([node("n1", 1)], [], LENDING), {}
    for number in range(1, 11):
        site.submit(restartable(number))
        for job_id in site.tick().placed:
            seen[job_id] = run([0] * 40, peak_mem_mib=0)
        site.states["n1"] = NodeState([gpu("n1", 0)], dict(seen))
    assert [site.jobs[job_id].binding.shards for job_id in seen] == [92] + [1] * 8


def test_under_the_preload_declared_memory_is_lent_to_a_job_that_would_otherwise_wait():
    tenant, newcomer = job(1, "mem=80G", batch=False), restartable(2, "mem=8G")
    assert beside(tenant, newcomer, **PRELOADED).limit_mib == 8 * GIB
    assert beside(tenant, newcomer, gpus=2, **PRELOADED).gpus == (1,)
    assert beside(job(1, ""), newcomer, gpus=2, **PRELOADED).gpus == (0,)


def test_a_job_that_holds_less_for_now_keeps_the_room_for_its_peak():
    site = Site([node("n1", 1)], [running(restartable(1), "n1", 0)], LENDING)
    now = JobStatus(job_id="1", uid=1000, memory_mib=GIB)
    so_far = {"1": run([0] * 40, peak_mem_mib=10 * GIB)}
    site.states["n1"] = NodeState([gpu("n1", 0, jobs=[now])], so_far)
    site.run(6)
    pool = site._scheduler.pool
    assert pool.reserved_mib() == {"1": 12 * GIB}


def test_a_job_that_withdraws_its_consent_lends_no_more():
    site = Site([node("n1", 1)], [restartable(1)], LENDING)
    site.tick()
    site.states["n1"] = NodeState([gpu("n1", 0)], {"1": run([0] * 40, peak_mem_mib=0)})
    site.tick()
    site.submit(replace(site.jobs["1"], requeue=False))
    site.submit(restartable(2))
    assert not site.tick().placed


@pytest.mark.parametrize(
    ("newcomer", "earlier", "similar", "size_gib"),
    [
        (restartable(2), [{}], False, 11),
        (job(2, ""), [{}], False, 12.5),
        (job(2, ""), [{}], True, 80),
        (job(2, ""), [{}] * 3, True, 15),
        (job(2, ""), [{"out_of_memory_mib": 12 * GIB}], False, None),
        (job(2, ""), [{"peak_mem_mib": 0}], False, None),
        (job(2, ""), [{"peak_mem_mib": 0, "interval_s": 60}], False, 0.25),
        (job(2, "by_default=1"), [{}] * 10, False, None),
        (restartable(2, "by_default=1"), [{}], False, 11),
    ],
)
def test_a_job_that_cannot_run_again_is_sized_with_more_care(newcomer, earlier, similar, size_gib):
    runs = [run([10] * 40, **{"peak_mem_mib": 10 * GIB} | each) for each in earlier]
    demand = Demand.of(Options(), build_profile(runs, similar=similar))
    sized = adapted(demand, newcomer, read_request(newcomer.comment), 0, LENDING)
    assert sized.memory_mib == (size_gib and size_gib * GIB)
    assert bool(sized.note) == (size_gib is None)


def test_a_site_may_spread_jobs_while_gpus_are_free():
    config = settings(slurm={"lend": True}, placement={"spread": True})
    assert beside(job(1, "mem=8G"), job(2, "mem=8G"), gpus=2).gpus == (0,)
    assert beside(job(1, "mem=8G"), job(2, "mem=8G"), gpus=2, config=config).gpus == (1,)


@pytest.mark.parametrize(("setbacks", "lends"), [(1, True), (2, False)])
def test_a_job_that_was_set_back_never_borrows_again_and_at_last_runs_alone(setbacks, lends):
    last = Binding("n1", (0,), 25, NOW_S - 60, "evicted", setbacks=setbacks)
    again = replace(bound(restartable(2), last), eligible_s=job(2).eligible_s)
    assert beside(restartable(1), again) is None
    site = Site([node("n1", 1)], [again], LENDING)
    assert site.tick().placed["2"].binding.setbacks == setbacks
    site.states["n1"] = NodeState([gpu("n1", 0)], {"2": run([0] * 40, peak_mem_mib=0)})
    site.submit(restartable(3))
    assert bool(site.tick().placed) == lends


def test_where_no_job_can_be_limited_none_gets_a_neighbour():
    site = Site([node("n1", 2)], [job(number, "mem=8G") for number in (1, 2, 3)])
    for each in site.states["n1"].gpus:
        each.limits = False
    site.run(6)
    assert [site.place(number) for number in (1, 2, 3)] == [("n1", 0), ("n1", 1), None]
