"""A job stays in its partition, whose other nodes it may have whole, and pays for what it gets."""

from dataclasses import replace

import pytest
from scheduler.queueing import NOW_S, Site, job, node, restartable, running

from slurm_colo.rpc.messages import Stops
from slurm_colo.scheduler import snapshot
from slurm_colo.scheduler.actions import Exclude, Rebill, Release
from slurm_colo.scheduler.forecast import forecast
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, Queued
from slurm_colo.slurm.policy import Partition, Preemption
from slurm_colo.slurm.records import ALONE

SMALL = "mem=8G"


def other(free_gpus=2, **fields):
    ordinary = replace(node("n2", 0, **fields), gpus=2, free_gpus=free_gpus)
    return replace(ordinary, models=frozenset(["a100"]))


def queued(number, exclude="n1", **fields):
    return Queued(job(number, comment="", reason="Resources", **fields), exclude=exclude)


def full(jobs, beside, queue=(), **facts):
    nodes = [node("n1", 1)]
    ordinary = OrdinaryJobs.of(queue, [*nodes, beside])
    return Site(nodes, [running(job(1), "n1", 0), *jobs], ordinary=ordinary, **facts)


def test_a_job_runs_only_on_its_partitions_nodes():
    nodes = [node("n1", partition="lab"), node("n2")]
    site = Site(nodes, [job(1), job(2, partition="lab"), job(3, partition="gone")])
    assert {key: e.binding.node for key, e in site.tick().placed.items()} == {"1": "n2", "2": "n1"}


@pytest.mark.parametrize(
    ("options", "beside", "queue", "released"),
    [
        ("mem=60G", other(), [], "23"),
        (SMALL, other(), [], "4"),  # the others fit beside job 1
        ("mem=60G", other(0), [], ""),
        ("mem=60G", other(partition="lab"), [], ""),
        ("mem=60G", other(state="drained"), [], ""),
        ("mem=60G&model=t4", other(), [], ""),
        ("mem=60G&nodes=n1", other(), [], ""),
        ("mem=60G&needs_shards=1", other(), [], ""),
        ("mem=60G&role=infer", other(), [], ""),
        ("mem=60G", other(), [queued(9, priority=999)], ""),
        ("mem=60G", other(0), [queued(9)], "2"),
    ],
)
def test_which_jobs_get_whole_gpus_rather_than_wait(options, beside, queue, released):
    site = full([job(number, options) for number in (2, 3, 4)], beside, queue)
    assert "".join(each.job.job_id for each in site.did(Release)) == released


def test_slurm_22_05_cannot_give_a_whole_gpu_to_a_job_that_has_asked_for_shards():
    site = full([job(2, gres="shard:g0:75")], other(), site=snapshot.Site(can_change_gpu=False))
    assert not site.did(Release)


def test_a_job_that_was_queued_before_the_pool_is_kept_off_it():
    site = full([], other(), [queued(8, exclude=""), queued(9, exclude="n[1,7]")])
    assert [(e.queued.job.job_id, e.nodes) for e in site.did(Exclude)] == [("8", {"n1"})]


def test_a_bind_passes_ordinary_jobs_that_wait_for_other_nodes():
    assert not full([job(2, SMALL)], other(0)).tick().placed["2"].first
    assert full([job(2, SMALL)], other(0), [queued(9, priority=999)]).tick().placed["2"].first


@pytest.mark.parametrize(
    ("stops", "model", "joins"),
    [
        (Stops(nodes=frozenset(["n9"]), accounts=frozenset(["art"])), "a100", True),
        (Stops(everywhere=True), "a100", False),
        (Stops(nodes=frozenset(["n1"])), "a100", False),
        (Stops(accounts=frozenset(["physics"])), "a100", False),
        (Stops(accounts=frozenset(["maths"])), "a100", False),
        (Stops(), ALONE, False),
    ],
)
def test_where_sharing_is_stopped_a_job_gets_a_gpu_of_its_own(stops, model, joins):
    jobs = [running(job(1, SMALL), "n1", 0, shards=10), job(2, SMALL, account="maths")]
    site = Site([node("n1", 2, model=model)], jobs, stops=stops)
    assert site.tick().placed["2"].binding.gpus == (0 if joins else 1,)


PRICED = snapshot.Site(bills=True, partitions={"gpu": Partition(priced=True)})


@pytest.mark.parametrize(("options", "billed_pct"), [("mem=20G", 25), ("mem=1M", 1), ("", 100)])
def test_a_job_is_billed_for_what_it_reserves(options, billed_pct):
    site = Site([node("n1")], [restartable(1, options)], site=PRICED)
    assert site.tick().placed["1"].binding.billed_pct == billed_pct


@pytest.mark.parametrize(("before_pct", "rebilled"), [(75, 0), (10, 1)])
def test_a_later_run_of_another_size_is_billed_anew(before_pct, rebilled):
    earlier = running(job(1), "n1", 0, bound_s=NOW_S - 999, billed_pct=before_pct)
    site = Site([node("n1")], [job(1, comment=earlier.comment, restarts=1)], site=PRICED)
    site.tick()
    assert len(site.did(Rebill)) == rebilled


@pytest.mark.parametrize(
    ("partition", "requeued"), [("low", True), ("low,ends", False), ("far", False), ("top", False)]
)
def test_the_site_requeues_only_where_a_higher_tier_has_the_same_nodes(partition, requeued):
    here = frozenset(["n1"])
    partitions = {
        "top": Partition(9, "", "requeue", nodes=here),
        "low": Partition(1, "", "requeue", nodes=here),
        "ends": Partition(1, "", "cancel", nodes=here),
        "far": Partition(1, "", "requeue", nodes=frozenset(["n2"])),
    }
    preemption = Preemption.of({"preempttype": "preempt/partition_prio"}, partitions, [])
    assert preemption.requeues(job(1, partition=partition)) is requeued
    assert preemption.victims_of(job(1, partition="top")) == {"low", "ends"}


def test_a_waiting_job_is_foreseen_to_start_as_time_limits_run_out():
    holder = running(job(1, time_limit_min=10), "n1", 0)
    waiting = [job(2, time_limit_min=5), job(3), job(4), job(5, partition="lab")]
    jobs = [snapshot.PoolJob.of(each) for each in (holder, *waiting)]
    found = forecast(snapshot.Snapshot(NOW_S, 0, jobs, [node("n1", 1)], {}), jobs[1:])
    assert found == {"2": (1, NOW_S + 600), "3": (2, NOW_S + 900), "4": (3, None), "5": (1, None)}
