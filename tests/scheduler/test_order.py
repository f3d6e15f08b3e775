from itertools import count
from types import SimpleNamespace

import pytest
from scheduler.queueing import NOW_S, Site, configure, job, node, ready, running, settings

from slurm_colo.scheduler import search_budget as search
from slurm_colo.scheduler.order import Order
from slurm_colo.slurm.records import TOP_PRIORITY

DAY_S = 86400
MULTIFACTOR = {
    "prioritytype": "priority/multifactor",
    "priorityweightage": "1000",
    "prioritymaxage": "2-00:00:00",
    "priorityweighttres": "cpu=5,gres/gpu=800,gres/gpu:h100=80",
    "priorityflags": "",
}


@pytest.fixture(autouse=True)
def multifactor(monkeypatch):
    configure(monkeypatch, **MULTIFACTOR)


def order(**fairness):
    return Order(settings(**fairness), SimpleNamespace(nodes=lambda _: [node("n1", 8)]))


@pytest.mark.parametrize(
    ("config", "parked", "priority"),
    [
        ({}, job(1, waited_s=DAY_S), 100 + 500 + 100),
        ({}, job(1, waited_s=9 * DAY_S), 100 + 1000 + 100),
        ({}, job(1, f"begin={NOW_S}", waited_s=DAY_S), 100 + 100),
        ({}, job(1, "gpus=4&model=h100"), 100 + 440),
        ({}, job(1, waited_s=DAY_S, priority=1, nice=10000), 1),
        ({}, job(1, priority=TOP_PRIORITY - 5), TOP_PRIORITY - 1),
        ({"prioritymaxage": "02:00:00"}, job(1, waited_s=1800), 100 + 250 + 100),
        ({"priorityflags": "accrue_always"}, job(1, waited_s=DAY_S), 100 + 100),
        ({"priorityflags": "max_tres,no_normal_tres"}, job(1, "gpus=2"), 100 + 1600),
        ({"priorityweighttres": "(null)"}, job(1), 100),
        ({"prioritytype": "priority/basic"}, job(1, waited_s=DAY_S), 100),
    ],
)
def test_what_parking_hides_is_restored(monkeypatch, config, parked, priority):
    configure(monkeypatch, **MULTIFACTOR | config)
    shown = parked.priority
    [(restored, _)] = order().sort(ready(parked), [], NOW_S)
    assert (restored.priority, parked.priority) == (priority, shown)


def test_age_overtakes_and_ties_go_to_the_earlier_job():
    jobs = job(4, priority=300), job(3, priority=300), job(2, waited_s=DAY_S), job(1)
    assert [each.job_id for each, _ in order().sort(ready(*jobs), [], NOW_S)] == list("2341")


def test_a_job_does_not_age_while_it_is_held():
    ours, old, released = order(), job(1, waited_s=DAY_S), job(2, waited_s=DAY_S)
    ours.sort(ready(old), [], NOW_S)
    for later_s, priorities in (100, [700, 200]), (1100, [706, 205]):
        result = ours.sort(ready(old, released), [], NOW_S + later_s)
        assert [each.priority for each, _ in result] == priorities


def test_finish_time_fairness_serves_the_user_who_has_least():
    tenants = [running(job(gpu), "n1", gpu) for gpu in range(6)]
    flood = [job(number, priority=900, waited_s=300) for number in range(10, 110)]
    few = [job(200, uid=2000), job(201, uid=2000, priority=150)]
    result = order(order="finish-time-fair").sort(ready(*flood, *few), tenants, NOW_S)
    numbers = [each.array_id for each, _ in result]
    assert numbers[0] == 201
    assert numbers.index(200) < 10
    assert [number for number in numbers if number < 200] == list(range(10, 110))


def ticks_until_the_large_job_starts(site, large):
    """At each tick the oldest small job ends, and two new ones arrive."""
    numbers = count(1000)
    site.submit(large)
    for tick in range(40):
        for uid in 2000, 3000:
            site.submit(job(next(numbers), "mem=35G", uid=uid))
        site.tick()
        if site.place(large.job_id):
            return tick
        del site.jobs[next(name for name, each in site.jobs.items() if not each.pending)]
    return None


def full_node(**fairness):
    tenants = [running(job(n, "mem=35G", uid=2000), "n1", n % 4, shards=44) for n in range(8)]
    return Site([node("n1"), node("n2", state="drained")], tenants, **fairness)


@pytest.mark.parametrize("name", ["priority", "finish-time-fair"])
@pytest.mark.parametrize(("size", "ticks"), [("mem=70G", 5), ("mem=70G&gpus=4", 8)])
def test_small_jobs_do_not_starve_a_large_one(name, size, ticks):
    site = full_node(order=name, patience_s=60)
    assert ticks_until_the_large_job_starts(site, job(99, size, waited_s=61)) <= ticks


def test_no_room_is_kept_before_the_patience_runs_out():
    large = job(99, "mem=70G&gpus=4", waited_s=601)
    assert ticks_until_the_large_job_starts(full_node(patience_s=7200), large) is None


def test_room_is_kept_where_the_time_limits_end_soonest():
    lasting = running(job(1, "mem=16G"), "n1", 0, shards=20)
    brief = running(job(2, "mem=32G", time_limit_min=5), "n1", 1, shards=40)
    site = Site([node("n1", 2)], [lasting, brief, job(3, "mem=70G", waited_s=601)])
    for number in 4, 5:
        site.submit(job(number, "mem=40G"))
    site.tick()
    assert [site.place(number) for number in (3, 4, 5)] == [None, ("n1", 0), None]


def test_room_is_kept_for_a_job_that_a_busy_tick_had_no_time_to_try(monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_S", 0)
    jobs = [running(job(1), "n1", 0), job(2, "gpus=2", waited_s=601), job(3)]
    site = Site([node("n1", 2)], jobs)
    site.tick(asked={3})
    assert not site.place(3)
