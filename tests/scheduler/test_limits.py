"""Slurm's rules for limits. tests/cluster/test_accounting.py has the real listings."""

import pytest
from scheduler.queueing import NOW_S, Site, job, node, running

from slurm_colo.scheduler.actions import Defer, Expire, WaitCause
from slurm_colo.slurm.accounting import AssocLimits, Rules
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, Queued


def association(account, limits="", user="", parent="", partition=""):
    return (
        f"ClusterName=c Account={account} UserName={user} Partition={partition} Priority=0 ID=2 "
        f"ParentAccount={parent} Lft=1 {limits} MinPrioThresh=\n"
    )


def qos(name, limits="", per_user="", users=("ada(1000)",)):
    entries = " ".join(f"{user}={{MaxJobsPU=N(0) MaxTRESPU={per_user}}}" for user in users)
    return f"QOS={name}(1) {limits} Account Limits No Accounts User Limits {entries}\n"


def ours(limits):
    return association("physics", limits, user="ada(1000)")


def site(listing, jobs, nodes=None, **rules):
    return Site(nodes or [node("n1", 8)], jobs, books=AssocLimits(listing, Rules(**rules)))


ONE, THREE = "GrpTRES=gres/gpu=1(0)", "GrpTRES=gres/gpu=3(0)"
PARTITION_AND_JOB = qos("part", ONE) + qos("normal", THREE)
RUN_MINUTES = "GrpTRESRunMins=gres/gpu=200(50),gres/shard=N(2000)"
MINUTES = "GrpTRESMins=gres/gpu=200(100),gres/shard=N(3000)"


@pytest.mark.parametrize(
    ("listing", "rules", "started"),
    [
        (ours("GrpTRES=cpu=2(0),gres/gpu=N(5)"), {}, 5),
        (ours("GrpTRES=gres/gpu=3(1)"), {}, 2),
        (ours("GrpTRES=gres/gpu=0(0)"), {}, 0),
        (ours("GrpTRES=gres/gpu=2(0),gres/shard=200(0)"), {}, 2),
        (ours("GrpTRES=gres/gpu=0(0),gres/shard=900(0)"), {}, 5),
        (ours(ONE) + association("physics", THREE, "ada(1000)", partition="gpu"), {}, 3),
        (association("physics", parent="root(1)") + association("root", THREE), {}, 3),
        (ours(ONE) + qos("normal", THREE), {}, 3),
        (ours(ONE) + qos("normal", per_user="gres/gpu=3(0)"), {}, 1),
        (ours(ONE), {"factors": {"normal": 2}}, 2),
        (qos("normal", per_user="gres/gpu=2(0)", users=["0", "1000"]), {}, 2),
        (PARTITION_AND_JOB, {"partition_qos": {"gpu": "part"}}, 1),
        (PARTITION_AND_JOB, {"partition_qos": {"gpu": "part"}, "overriding": {"normal"}}, 3),
        (ours(RUN_MINUTES), {}, 2),
        (ours(MINUTES), {"safe": True}, 1),
        (ours("GrpTRESMins=gres/gpu=200(100),gres/shard=N(10000)"), {}, 0),
    ],
)
def test_how_many_of_five_large_jobs_start(listing, rules, started):
    jobs = [job(number, time_limit_min=60) for number in range(5)]
    assert len(site(listing, jobs, **rules).tick().placed) == started


def test_busy_jobs_with_little_memory_cannot_spread_over_more_gpus():
    jobs = [job(number, "mem=1G&util=100") for number in range(5)]
    assert len(site(ours(THREE), jobs).tick().placed) == 3


def test_each_user_has_their_own_count():
    listing = qos("normal", per_user="gres/gpu=1(0)", users=["ada(1000)", "bo(2000)"])
    jobs = [job(1), job(2), job(3, uid=2000)]
    assert set(site(listing, jobs).tick().placed) == {"1", "3"}


def test_a_limit_on_one_model_leaves_the_others_open():
    nodes = [node("n1"), node("n2", 1, model="t4")]
    cluster = site(ours("GrpTRES=gres/gpu:a100=1(0)"), [job(n) for n in range(4)], nodes)
    assert sorted(cluster.place(number)[0] for number in cluster.tick().placed) == ["n1", "n2"]


def test_an_owner_who_is_over_the_limit_cannot_even_join():
    jobs = [running(job(1), "n1", 0), job(2, "mem=1G")]
    assert (
        "has used 2 of 1 GPUs" in site(ours("GrpTRES=gres/gpu=1(1)"), jobs).tick().waiting["2"].text
    )


def test_no_room_is_kept_for_a_job_over_a_limit():
    jobs = [job(1, "gpus=8", waited_s=9999), job(2, uid=2000)]
    assert set(site(ours(ONE), jobs).tick().placed) == {"2"}


def test_naming_several_qoses_escapes_none():
    jobs = [job(number, qos="normal,part") for number in range(3)]
    assert len(site(PARTITION_AND_JOB, jobs).tick().placed) == 1


def test_a_safe_budget_counts_what_running_jobs_may_yet_use():
    jobs = [running(job(1, time_limit_min=600), "n1", 0), job(2, time_limit_min=60)]
    assert "GrpTRESMins" in site(ours(MINUTES), jobs, safe=True).tick().waiting["2"].text


def test_when_slurm_refuses_a_holder_its_jobs_are_bound_one_at_a_time():
    cluster = site(ours(""), [job(number, "mem=1G") for number in range(4)])
    cluster.refuses = lambda job, node: "QOSMaxJobsPerUserLimit"
    assert len(cluster.tick().placed) == 4
    assert len(cluster.tick(6).parked) == 4
    assert {wait.cause for wait in cluster.tick().waiting.values()} == {WaitCause.LIMIT}
    assert len(cluster.tick(15).placed) == 1


def test_a_job_that_lists_two_partitions_takes_the_one_whose_limit_lets_it():
    nodes = [node("n1", partition="lab"), node("n2")]
    jobs = [job(number, partition="lab,gpu") for number in range(4)]
    cluster = site(qos("part", "GrpTRES=gres/gpu=0(0)"), jobs, nodes, partition_qos={"lab": "part"})
    assert [bind.binding.node for bind in cluster.tick().placed.values()] == ["n2"] * 4


def deferrals(cluster, *queue):
    cluster.facts["ordinary"] = OrdinaryJobs({}, {}, [Queued(each) for each in queue])
    return {task: each.seconds for each in cluster.did(Defer) for task in each.tasks}


def ordinary(number, **fields):
    return job(number, **{"comment": "", "eligible_s": NOW_S, "reason": "None"} | fields)


def test_ordinary_jobs_get_only_what_shared_ones_leave_of_a_limit():
    cluster = site(ours(THREE), [running(job(1), "n1", 0)])
    queue = ordinary(2), ordinary(3, job_id="3_[0-2%2]"), ordinary(4, uid=2000)
    assert deferrals(cluster, *queue) == {"3_1": 600, "3_2": 600}


def test_an_ordinary_job_is_kept_back_in_the_cycle_that_uses_its_limit_up():
    assert deferrals(site(ours(ONE), [job(1)]), ordinary(2, dependency="afterok:9")) == {"2": 600}


def test_a_deferred_job_is_let_go_and_has_its_turn_before_a_shared_one():
    deferred = ordinary(2, comment=" colo-waits: limit", eligible_s=NOW_S + 500)
    cluster = site(ours(ONE), [running(job(1), "n1", 0)])
    assert deferrals(cluster, deferred) == {}
    del cluster.jobs["1"]
    assert deferrals(cluster, deferred) == {"2": 0}
    cluster.submit(job(3))
    assert (deferrals(cluster, ordinary(2)), cluster.place(3)) == ({}, None)


def test_a_users_own_begin_time_is_left_alone():
    cluster = site(ours(ONE), [running(job(1), "n1", 0)])
    assert deferrals(cluster, ordinary(2, eligible_s=NOW_S + 3600)) == {}


@pytest.mark.parametrize(
    ("used", "safe", "ended"), [(99, False, 0), (100, False, 1), (100, True, 0)]
)
def test_a_shared_job_ends_when_its_gpu_minutes_run_out(used, safe, ended):
    listing = ours(f"GrpTRESMins=gres/gpu=200(100),gres/colo=N({100 * used})")
    assert len(site(listing, [running(job(1), "n1", 0)], safe=safe).did(Expire)) == ended
