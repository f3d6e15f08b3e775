"""A job that Slurm would start now starts within 30 s, and none that cannot start blocks others."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from scheduler.queueing import NOW_S, Site, gpu, job, node, running

from slurm_colo.rpc.messages import JobStatus
from slurm_colo.scheduler import snapshot
from slurm_colo.scheduler.actions import WaitCause
from slurm_colo.scheduler.snapshot import Failure, NodeState
from slurm_colo.slurm.policy import Preemption
from slurm_colo.slurm.records import ANY_NODE
from slurm_colo.slurm.reservations import Reservation

N1 = frozenset(["n1"])


def two_nodes(*jobs, **facts):
    return Site([node("n1", 1), node("n2", 1)], jobs, **facts)


@pytest.mark.parametrize(
    ("reservation", "fields", "where"),
    [
        (Reservation("r", 0, NOW_S + 99, N1), {}, "n2"),
        (Reservation("r", 0, NOW_S + 99, N1), {"reservation": "r"}, "n1"),
        (Reservation("r", 0, NOW_S + 99, frozenset(["n2"])), {"reservation": "x,r"}, "n2"),
        (Reservation("r", NOW_S + 9, NOW_S + 99, N1), {"reservation": "r"}, None),
        (Reservation("r", 0, NOW_S + 99, frozenset(), flexible=True), {"reservation": "r"}, "n1"),
        (Reservation("r", 0, NOW_S + 99, N1, porous=True), {}, "n1"),
        (Reservation("r", 0, NOW_S - 1, N1), {}, "n1"),
        (Reservation("r", NOW_S + 600, NOW_S + 999, N1), {"time_limit_min": 10}, "n1"),
        (Reservation("r", NOW_S + 600, NOW_S + 999, N1), {"time_limit_min": 11}, "n2"),
        (Reservation("r", NOW_S + 600, NOW_S + 999, N1), {"time_min_min": 5}, "n1"),
    ],
)
def test_reservations(reservation, fields, where):
    site = two_nodes(job(1, **fields), reservations=[reservation])
    site.tick()
    assert site.place(1) == (where and (where, 0))


def test_a_powered_down_node_is_woken_only_when_nothing_else_fits():
    site = Site([node("n1", 2, "idle~"), node("n2", 1)], [job(number) for number in range(4)])
    del site.states["n1"]
    placed = site.tick().placed
    assert [site.place(number) for number in range(4)] == [("n2", 0), ("n1", 0), ("n1", 1), None]
    assert placed["1"].binding.shards == 100
    assert "unshared" in placed["1"].binding.why and "powered down" in placed["1"].binding.why


def test_a_node_without_a_watcher_gets_whole_gpus_once_all_have_had_time_to_report():
    site = Site([node("n1", 1)], [job(1)])
    site.states.clear()
    assert "no watcher" in site.tick(-990).waiting["1"].text
    assert site.tick(6).placed["1"].binding.shards == 100


def test_a_job_takes_the_gpu_of_jobs_that_its_qos_preempts():
    tenants = running(job(1), "n1", 0), running(job(2, qos="low"), "n2", 0)
    site = two_nodes(*tenants, job(3), job(4, qos="high"), job(5, qos="high"))
    site.facts["site"] = snapshot.Site(preemption=Preemption(victims={"high": ["low"]}))
    assert {key: each.binding.node for key, each in site.tick().placed.items()} == {"4": "n2"}


def test_no_job_preempts_one_that_slurm_has_forgotten():
    site = Site([node("n1", 1)], [running(job(1, qos="low"), "n1", 0), job(2, qos="high")])
    site.facts["site"] = snapshot.Site(
        preemption=Preemption(victims={"high": ["low"]}), forgotten_before_s=NOW_S + 1
    )
    assert not site.tick(2).placed


def test_a_job_refused_on_one_node_goes_to_another_and_still_shares():
    site = two_nodes(job(1))
    site.refuses = lambda job, node: "ReqNodeNotAvail" if node == "n1" else None
    site.run(12)
    assert (site.place(1), site.jobs["1"].binding.shards) == (("n2", 0), 75)


def test_a_bind_that_fails_is_not_tried_on_the_same_node():
    site = two_nodes(job(1))
    site.facts["failures"] = [Failure(site.tick().placed["1"], "invalid gres")]
    site.submit(job(1))
    assert site.tick().placed["1"].binding.node == "n2"


def test_slurm_finds_the_one_node_in_a_hundred():
    site = Site([node(f"n{number}", 1) for number in range(100)], [job(1)])
    site.refuses = lambda job, node: None if node == "n77" else "BadConstraints"
    site.run(24)
    assert (site.place(1), site.jobs["1"].binding.node) == (("n77", 0), ANY_NODE)


def test_of_many_jobs_that_lack_a_licence_one_waits_in_slurm_and_none_holds_a_gpu():
    site = two_nodes(*(job(number, licenses="x") for number in range(50)))
    site.refuses = lambda job, node: "Licenses" if job.licenses else None
    site.run(12)
    site.submit(job(99, "mem=80G"))
    outcome = site.tick()
    assert set(outcome.placed) == {"99"}
    assert {wait.cause for wait in outcome.waiting.values()} == {WaitCause.SLURM}
    assert all("Licenses" in wait.text for wait in outcome.waiting.values())
    site.run(300)
    site.refuses = lambda job, node: None
    site.tick()
    assert site.place(0) == ("n2", 0)


def handed():
    site = two_nodes(job(1))
    site.refuses = lambda job, node: "Licenses"
    site.run(30)
    assert site.jobs["1"].binding.node == ANY_NODE
    return site


def test_a_handed_job_that_lacks_room_is_taken_back_since_it_would_block_the_pool():
    site = handed()
    site.refuses = lambda job, node: "Resources"
    assert set(site.tick(6).parked) == {"1"}


def test_a_slurm_that_has_lost_count_of_its_tenants_picks_no_node():
    site = handed()
    site.submit(running(job(2), "n2", 0))
    site.facts["site"] = snapshot.Site(forgotten_before_s=NOW_S + 1)
    assert set(site.tick().parked) == {"1"}
    for _ in range(40):
        assert all(each.binding.node == "n1" for each in site.tick(3).placed.values())


@pytest.mark.parametrize(("can_change_gpu", "place"), [(True, ("n1", 1)), (False, None)])
def test_a_requeued_job_is_parked_and_keeps_its_gpu_number_only_on_old_slurm(can_change_gpu, place):
    requeued = replace(running(job(1), "n1", 0), state="PENDING", node="", eligible_s=NOW_S + 120)
    site = Site([node("n1", 2)], [requeued], site=snapshot.Site(can_change_gpu=can_change_gpu))
    assert site.tick().parked["1"].reason == "it was requeued"
    site.submit(job(2))
    assert set(site.tick(119).placed) == {"2"}
    site.tick(2)
    assert site.place(1) == place


def test_the_limit_of_an_array_is_the_one_that_slurm_has_now():
    tasks = [job(1, "mem=1G&throttle=1", job_id=f"1_{task}") for task in range(6)]
    site = two_nodes(*tasks)
    assert len(site.tick().placed) == 1
    site.facts["throttles"] = {1: 3}
    assert len(site.tick().placed) == 2


@pytest.mark.parametrize(("options", "number"), [("mem=40G", 1), ("", 1), ("mem=8G&nodes=n1", 1)])
def test_a_gpu_that_an_orphan_fills_comes_last(options, number):
    site = Site([node("n1", 2)], [job(1, options), job(2, "mem=80G")])
    site.states["n1"] = NodeState([gpu("n1", 0, stray_mib=70000), gpu("n1", 1)])
    assert "outside any job" in site.tick().waiting["2"].text
    assert site.place(1) == ("n1", number)


def test_the_one_job_that_fits_an_empty_gpu_is_found_at_once_however_deep_it_lies():
    blocked = [job(number, "nodes=n1", mem_mib=number) for number in range(2, 1000)]
    site = two_nodes(running(job(1), "n1", 0), *blocked, job(1000, ""))
    site.cost_s = 10
    assert set(site.tick().placed) == {"1000"}
    assert site.looked_up == {"1", "2", "1000"}


def test_deep_in_a_queue_a_job_that_fits_is_tried_before_those_larger_than_a_refused_one():
    large = [job(number, f"mem={30000 + number}M") for number in range(2, 1000)]
    site = Site([node("n1", 1)], [running(job(1), "n1", 0), *large, job(1000, "mem=1G")])
    site.cost_s = 0.2
    assert set(site.tick().placed) == {"1000"}


def test_no_script_is_fetched_for_a_job_whose_declared_size_fits_nowhere():
    site = Site([node("n1", 1)], [running(job(1), "n1", 0), job(2), job(3, "mem=1G")])
    assert set(site.tick().placed) == {"3"}
    assert site.looked_up == {"1", "3"}


def test_a_job_whose_script_cannot_be_fetched_still_gets_an_empty_gpu():
    site = two_nodes(job(1, ""))
    site.unreadable = {"1"}
    assert site.tick().placed["1"].binding.shards == 100


SERVER = "mem=8G&role=infer&slo=p99:1s"


@pytest.mark.parametrize(
    ("tenant", "newcomer", "holdable", "shares"),
    [
        (job(1, SERVER), job(2, "mem=8G"), True, True),
        (job(1, SERVER), job(2, "mem=8G", batch=False), True, False),
        (job(1, "mem=8G", batch=False), job(2, SERVER), True, False),
        (job(1, "mem=8G"), job(2, SERVER), False, False),
        (job(1, SERVER, batch=False), job(2, "mem=8G"), True, True),
    ],
)
def test_a_job_that_cannot_be_paused_never_meets_an_slo(tenant, newcomer, holdable, shares):
    site = Site([node("n1", 1)], [running(tenant, "n1", 0, shards=10), newcomer])
    status = JobStatus(job_id="1", uid=1000, holdable=holdable)
    site.states["n1"] = NodeState([gpu("n1", 0, jobs=[status])])
    assert bool(site.tick().placed) == shares


@examples(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sets(st.sampled_from(["n0", "n1", "n2"])), min_size=1, max_size=2),
    st.sampled_from(["ReqNodeNotAvail", "Licenses", "BadConstraints"]),
    st.integers(0, 100),
)
def test_whatever_slurm_refuses_a_job_starts_within_30_s_of_being_allowed(accepted, reason, ticks):
    """Each job has nodes that will take it, for causes unknown to us, from some moment on."""
    jobs = [job(number, cpus=number + 1) for number in range(len(accepted))]
    site = Site([node(f"n{number}", 2) for number in range(3)], jobs)
    site.refuses = lambda job, node: reason
    site.run(3 * ticks)
    site.refuses = lambda job, node: None if node in accepted[job.array_id] else reason
    site.run(30)
    assert [bool(site.place(number)) for number in range(len(jobs))] == list(map(bool, accepted))


def test_a_job_that_must_keep_its_gpu_number_is_told_so():
    jobs = [running(job(1), "n1", 0), job(2, gres="shard:g0:75")]
    site = Site([node("n1", 2)], jobs, site=snapshot.Site(can_change_gpu=False))
    assert "only GPU 0 again" in site.tick().waiting["2"].text


@pytest.mark.parametrize(
    ("reason", "gres", "place"),
    [
        ("BadConstraints", "shard:g0:100", ("n1", 0)),
        ("ReqNodeNotAvail, UnavailableNodes:n2", "shard:g0:100", ("n1", 0)),
        ("ReqNodeNotAvail, UnavailableNodes:n2", "shard:100", None),
        ("Resources", "shard:g0:100", None),
        ("ReqNodeNotAvail, May be reserved for other job", "shard:g0:100", ("n1", 0)),
    ],
)
def test_a_restored_job_is_taken_back_only_from_a_node_where_it_cannot_start(reason, gres, place):
    restored = job(1, "mem=60G colo-restored/1", eligible_s=NOW_S, reason=reason, gres=gres)
    site = two_nodes(restored)
    site.run(6)
    assert site.place(1) == place
    assert ("colo-restored" in site.jobs["1"].comment) == (place is None)
