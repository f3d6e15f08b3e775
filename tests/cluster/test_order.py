"""Which waiting job gets the next GPU."""

import time

LARGE = "--colo --colo-mem=60G --colo-util=10 --no-requeue -w n1"  # so it lends nothing
FOREVER = "exec sleep 600"


def test_the_age_that_parking_hides_still_decides(cluster, reconfigure):
    reconfigure(slurm="PriorityWeightAge=600000\nPriorityMaxAge=10")  # 1,000 a second
    cluster.submit(f"{LARGE} --gres=gpu:3", FOREVER).wait_running()
    last = cluster.submit(LARGE, FOREVER).wait_running()
    older = cluster.submit(f"{LARGE} --priority=100", FOREVER)
    submitted_s = older.status()["submitted_s"]
    cluster.wait(lambda: time.time() > submitted_s + 2, "it to age")
    newer = cluster.submit(f"{LARGE} --priority=900", FOREVER)
    last.cancel()
    older.wait_running()
    assert newer.field("JobState") == "PENDING"


def test_finish_time_fairness_serves_the_user_who_has_nothing(cluster, users, reconfigure):
    reconfigure(colo='[fairness]\norder = "finish-time-fair"')
    alice, bob = users
    alice.submit(f"{LARGE} --gres=gpu:3", FOREVER).wait_running()
    last = cluster.submit(LARGE, FOREVER).wait_running()
    earlier, later = (user.submit(LARGE, FOREVER) for user in (alice, bob))
    last.cancel()
    later.wait_running()
    assert earlier.field("JobState") == "PENDING"
