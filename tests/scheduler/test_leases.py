import pytest
from scheduler.queueing import NOW_S, Site, job, node, running, settings

from slurm_colo.scheduler.actions import Recall

LEASED = "mem=60G&lease=30m"


def holder(number, gpu=0, options=LEASED, ran_s=3600, **fields):
    each = job(number, options, time_limit_min=1440, **fields)
    return running(each, "n1", gpu, shards=30, bound_s=NOW_S - ran_s)


def short(number=9, options="mem=60G", waited_s=300, **fields):
    return job(number, options, waited_s, **{"time_limit_min": 20} | fields)


def recalled(site):
    return {each.job.job_id: each.why for each in site.tick().actions if isinstance(each, Recall)}


def test_the_gpu_goes_to_the_waiter_that_it_was_taken_back_for():
    site = Site([node("n1", 1)], [holder(1), short()])
    assert "waited longer" in recalled(site)["1"]
    assert recalled(site).keys() == {"1"}
    site.submit(job(2, priority=10**6))
    del site.jobs["1"]
    assert site.tick().placed.keys() == {"9"}
    assert not recalled(site)


@pytest.mark.parametrize(
    "jobs",
    [
        [holder(1, options="mem=60G"), short()],
        [holder(1, ran_s=1700), short()],
        [holder(1), short(waited_s=10)],
        [holder(1), short(waited_s=1800, time_limit_min=1440)],
        [holder(1), holder(2, options="mem=10G"), short(options="mem=75G")],
        [holder(1), short(cpus=65)],
        [holder(1), short(priority=0)],
    ],
)
def test_when_nobody_is_recalled(jobs):
    assert not recalled(Site([node("n1", 1)], jobs))


def test_a_waiter_recalls_only_what_it_needs_and_stops_if_it_leaves():
    site = Site([node("n1", 4)], [*(holder(n, n) for n in range(4)), short(9, "mem=60G&gpus=2")])
    assert len(recalled(site)) == len(recalled(site)) == 2
    del site.jobs["9"]
    assert not recalled(site)


def test_a_job_moves_to_a_fuller_gpu_to_free_its_own():
    tenants = [holder(1, 0, "mem=30G&lease=30m"), holder(2, 1, "mem=30G")]
    waiter = short(options="mem=70G", waited_s=200, time_limit_min=1440)
    assert "fits beside other jobs" in recalled(Site([node("n1", 2)], [*tenants, waiter]))["1"]


@pytest.mark.parametrize(("lease", "first"), [("30m", "2"), ("2h", "1")])
def test_a_site_may_let_jobs_with_a_short_lease_go_first(lease, first):
    jobs = [job(1), job(2, f"mem=60G&lease={lease}")]
    site = Site([node("n1", 1)], jobs, settings(fairness={"lease_priority": 10}))
    assert site.tick().placed.keys() == {first}
