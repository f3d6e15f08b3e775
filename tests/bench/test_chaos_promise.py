"""The chaos run's judge finds a job that waits beside room, and no other."""

from dataclasses import replace

import pytest

from colo_bench.chaos.jobs import Order
from colo_bench.chaos.promise import (
    BEHIND_RESTORED,
    KEPT_NUMBER,
    REQUEUED,
    UNLIKE_NUMBERS,
    Judge,
)
from colo_bench.chaos.site import SCAVENGER, URGENT
from colo_bench.chaos.view import Job, Node, Reservation, View

NOW_S = 1000
ORDER = Order(1, "--colo", "true", limit_min=5)
WAITING = Job("PENDING", "BeginTime", {}, frozenset(), None, "")
TENANT = replace(WAITING, state="RUNNING", shards={("n1", 0): 10})
NODE = Node(True, 4, 8192, frozenset({"a100"}), {0: 400, 1: 400})


def openings(order=ORDER, job=WAITING, node=NODE, tenant=ORDER, **reservations):
    view = View(NOW_S, {"1": TENANT, "2": job}, {"n1": node}, reservations)
    waits = Judge(keeps_numbers=True).waits(view, {"1": tenant, "2": order}, 0)
    return {opening.gpu: opening.excuse for opening in waits}


def test_a_clock_runs_for_as_long_as_the_gpu_stays_vacant():
    judge, orders = Judge(keeps_numbers=False), dict.fromkeys("123", ORDER)

    def waits(clock_s, **others):
        jobs = {"1": TENANT, "2": WAITING, **others}
        return list(judge.waits(View(NOW_S, jobs, {"n1": NODE}, {}), orders, clock_s).values())

    assert waits(0) == [0]
    assert waits(31) == [31]
    assert waits(32, **{"3": replace(TENANT, shards={("n1", 1): 1})}) == []
    assert waits(33, **{"3": replace(TENANT, state="COMPLETING", shards={})}) == []
    assert waits(34) == [0]


@pytest.mark.parametrize(
    "change",
    [
        {"gpus": 2},
        {"node_count": 2},
        {"cpus": 5},
        {"mem_gib": 9},
        {"node": "n2"},
        {"exclude": "n1"},
        {"feature": "ssd"},
        {"reservation": "gone"},
        {"begin_s": NOW_S + 1},
        {"deadline_s": NOW_S + 299},
    ],
)
def test_a_job_that_slurm_would_not_start_has_no_clock(change):
    assert not openings(replace(ORDER, **change))


def test_reservations_admit_their_own_jobs_and_those_that_end_before_them():
    ahead, active = Reservation("n1", NOW_S + 600, 9999), Reservation("n1", 0, 9999)
    assert openings(works=ahead) == {1: None}
    assert not openings(replace(ORDER, limit_min=None), works=ahead)
    assert not openings(mine=active)
    assert openings(replace(ORDER, reservation="mine"), mine=active) == {1: None}


def test_a_gpu_is_room_for_a_job_that_preempts_its_tenants():
    urgent = replace(ORDER, qos=URGENT)
    assert openings(urgent, tenant=replace(ORDER, qos=SCAVENGER)) == {0: None, 1: None}
    assert openings(urgent) == {1: None}


def test_known_exceptions_are_named_and_go_no_further():
    assert openings(job=replace(WAITING, numbers=frozenset({0}))) == {1: KEPT_NUMBER}
    assert openings(job=replace(WAITING, numbers=frozenset({1}))) == {1: None}
    assert openings(job=replace(WAITING, requeued_s=NOW_S - 10)) == {1: REQUEUED}
    assert openings(job=replace(WAITING, requeued_s=NOW_S - 60)) == {1: None}


@pytest.mark.parametrize(("taken", "excuse"), [(0, None), (1, UNLIKE_NUMBERS)])
def test_a_job_of_two_nodes_is_promised_the_numbers_that_are_vacant_on_both(taken, excuse):
    tenant = replace(TENANT, shards={("n1", 0): 10, ("n2", taken): 10})
    view = View(NOW_S, {"1": tenant, "2": WAITING}, {"n1": NODE, "n2": NODE}, {})
    orders = dict.fromkeys("12", replace(ORDER, node_count=2))
    waits = Judge(keeps_numbers=False).waits(view, orders, 0)
    assert [(each.node, each.excuse) for each in waits] == [("n1", excuse), ("n2", excuse)]


@pytest.mark.parametrize(
    ("change", "gpus", "excuse"),
    [
        ({}, 2, BEHIND_RESTORED),
        ({}, 1, None),
        ({"priority": 0}, 2, None),
        ({"awaits": frozenset({"n2"})}, 2, None),
        ({"reason": "JobHeldUser"}, 2, None),
    ],
)
def test_a_restored_job_excuses_only_those_behind_it_while_it_lacks_room(change, gpus, excuse):
    restored = replace(WAITING, **{"priority": 1, "awaits": frozenset({"n1"}), **change})
    view = View(NOW_S, {"1": TENANT, "2": WAITING, "3": restored}, {"n1": NODE}, {})
    orders = {"1": ORDER, "2": ORDER, "3": replace(ORDER, gpus=gpus)}
    waits = Judge(keeps_numbers=False).waits(view, orders, 0)
    assert [each.excuse for each in waits if each.job_id == "2"] == [excuse]


@pytest.mark.parametrize(("nodes", "promised"), [("n1 n2", set()), ("n1 n2 n3", {"n2", "n3"})])
def test_a_job_of_two_nodes_is_excused_only_if_it_needs_the_kept_one(nodes, promised):
    restored = replace(WAITING, priority=1, awaits=frozenset({"n1"}))
    jobs = {"1": TENANT, "2": WAITING, "3": restored}
    view = View(NOW_S, jobs, dict.fromkeys(nodes.split(), NODE), {})
    orders = {"1": ORDER, "2": replace(ORDER, node_count=2), "3": replace(ORDER, gpus=2, node="n1")}
    waits = [
        each for each in Judge(keeps_numbers=False).waits(view, orders, 0) if each.job_id == "2"
    ]
    assert {each.node for each in waits if not each.excuse} == promised
    assert {each.node for each in waits if each.excuse == BEHIND_RESTORED} == set(nodes.split())
