from itertools import count

import pytest
from scheduler.queueing import NOW_S, Site, job, node, running, settings

from slurm_colo.scheduler import snapshot
from slurm_colo.scheduler.actions import WaitCause
from slurm_colo.scheduler.order import Order
from slurm_colo.scheduler.pool import Seat
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.priority import weights_of
from slurm_colo.slurm.records import TOP_PRIORITY
from slurm_colo.slurm.request import read_request

DAY_S = 86400
MULTIFACTOR = {
    "prioritytype": "priority/multifactor",
    "priorityweightage": "1000",
    "prioritymaxage": "2-00:00:00",
    "priorityweighttres": "cpu=5,gres/gpu=800,gres/gpu:h100=80",
    "priorityflags": "",
}


def order(**fairness):
    return Order(settings(fairness=fairness).fairness)


def ready(*jobs):
    return [Waiter(each, read_request(each.comment)) for each in jobs]


def at(now_s=NOW_S, **config):
    site = snapshot.Site(weights_of(MULTIFACTOR | config))
    return snapshot.Snapshot(now_s, 0, [], [node("n1", 8)], {}, site)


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
def test_what_parking_hides_is_restored(config, parked, priority):
    [restored] = order().sort(ready(parked), [], at(**config))
    assert restored.priority == priority


def test_age_overtakes_and_ties_go_to_the_earlier_job():
    jobs = job(4, priority=300), job(3, priority=300), job(2, waited_s=DAY_S), job(1)
    assert [each.job.job_id for each in order().sort(ready(*jobs), [], at())] == list("2341")


def test_a_job_does_not_age_while_it_is_held():
    ours, (old, released) = order(), ready(job(1, waited_s=DAY_S), job(2, waited_s=DAY_S))
    ours.sort([old], [], at())
    for later_s, priorities in (100, [700, 200]), (1100, [706, 205]):
        result = ours.sort([old, released], [], at(NOW_S + later_s))
        assert [each.priority for each in result] == priorities


def test_finish_time_fairness_serves_the_user_who_has_least():
    seats = [Seat(snapshot.PoolJob.of(job(gpu)), [("n1", gpu)]) for gpu in range(6)]
    flood = [job(number, priority=900, waited_s=300) for number in range(10, 110)]
    few = [job(200, uid=2000), job(201, uid=2000, priority=150)]
    result = order(order="finish-time-fair").sort(ready(*flood, *few), seats, at())
    numbers = [each.job.array_id for each in result]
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
    return Site([node("n1"), node("n2", state="drained")], tenants, settings(fairness=fairness))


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


def test_room_is_kept_for_a_job_that_a_busy_tick_had_no_time_to_try():
    first, large = job(2, "gpus=2", waited_s=60, cpus=2), job(3, "gpus=2", waited_s=601)
    site = Site([node("n1", 2)], [running(job(1), "n1", 0), first, large, job(4)])
    site.cost_s = 10
    assert site.tick().waiting["3"].text == "others come first"
    assert not site.place(4)


def test_a_job_that_ends_before_the_kept_gpus_are_needed_may_use_them():
    tenant = running(job(1, time_limit_min=60), "n1", 0)
    late, brief = job(3, time_limit_min=61), job(4, time_limit_min=30)
    site = Site([node("n1", 2)], [tenant, job(2, "gpus=2", waited_s=601), late, brief])
    assert set(site.tick().placed) == {"4"}


@pytest.mark.parametrize("large", [{"cpus": 65}, {"mem_mib": 2**20 + 1}, {"reservation": "later"}])
def test_no_room_is_kept_where_a_job_can_never_run(large):
    jobs = [running(job(1), "n1", 0), job(2, "gpus=2", waited_s=601, **large), job(3)]
    assert set(Site([node("n1", 2)], jobs).tick().placed) == {"3"}


def test_no_room_is_kept_for_a_job_whose_script_cannot_be_fetched():
    small = running(job(1, "mem=8G"), "n1", 0, shards=10)
    site = Site([node("n1", 1)], [small, job(2, "", waited_s=601), job(3, "mem=8G")])
    site.unreadable = {"2"}
    outcome = site.tick()
    assert (outcome.waiting["2"].cause, set(outcome.placed)) == (WaitCause.FAULT, {"3"})
