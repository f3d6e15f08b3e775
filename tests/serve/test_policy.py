from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.serve.policy import Policy, Seen

HOUR = 3600


def ready(job_id, left_s=HOUR, **more):
    return Seen(job_id, True, left_s, 2 * HOUR, **more)


def test_a_successor_comes_early_enough_and_the_old_replica_goes_only_once_it_is_ready():
    policy = Policy(1, 1, 0)
    policy.started(100)
    assert policy.plan([ready("old", 200)], 0, 0, 1) == (0, [])
    assert policy.plan([ready("old", 190)], 0, 0, 2) == (1, [])
    assert policy.plan([ready("old", 150), Seen("new")], 0, 0, 3) == (0, [])
    assert policy.plan([ready("old", 90), ready("new")], 0, 0, 4) == (0, ["old"])


@given(st.integers(1, 3), st.integers(120, 3000), st.floats(0.01, 0.45))
def test_over_ten_time_limits_a_replica_is_always_ready(count, limit_s, start_share):
    policy, start_s, submitted = Policy(count, count, 0), int(start_share * limit_s), {}
    for now_s in range(0, 10 * limit_s, 5):
        ages = {job_id: now_s - at_s for job_id, at_s in submitted.items()}
        if any(start_s <= age < start_s + 5 for age in ages.values()):
            policy.started(start_s)
        seen = [Seen(j, a >= start_s, limit_s - a, limit_s) for j, a in ages.items() if a < limit_s]
        assert now_s < start_s + 5 or sum(each.ready for each in seen) >= count
        assert len(seen) <= 4 * count
        submit, drain = policy.plan(seen, 0, 0, now_s)
        submitted = {job_id: at_s for job_id, at_s in submitted.items() if job_id not in drain}
        submitted |= {f"{now_s}.{n}": now_s for n in range(submit)}


def test_a_script_that_keeps_failing_is_tried_less_and_less_often():
    policy, tries_s = Policy(1, 1, 0), []
    for now_s in range(3000):
        if policy.plan([], 0, 0, now_s).submit:
            tries_s.append(now_s)
            policy.ended(now_s, failed=True)
    assert tries_s[:5] == [0, 1, 6, 16, 36] and tries_s[-1] - tries_s[-2] == 600


def run(policy, since_s, seconds, **facts):
    for now_s in range(since_s, since_s + seconds):
        replicas = [ready(str(n), **facts) for n in range(policy.wanted)]
        policy.plan(replicas, 0, 0 if facts.get("open") else now_s - since_s, now_s)
    return policy.wanted


def test_it_follows_the_load_down_to_nothing_and_up_again():
    policy = Policy(0, 3, 0)
    assert run(policy, 0, 300, open=1, missing=True) == 1  # another would not help
    assert run(policy, 300, 100, open=6, missing=True) == 3
    assert run(policy, 400, 900, open=4) == 3
    assert run(policy, 1300, 1200, open=1) == 1
    assert run(policy, 2500, 700) == 0
    assert policy.plan([], 1, 0, 3200) == (1, [])


def test_it_adopts_as_many_as_its_range_allows():
    policy, replicas = Policy(1, 2, 0), [ready("a"), Seen("b"), ready("c")]
    policy.adopt(replicas)
    assert policy.plan(replicas, 0, 0, 1) == (0, ["b"])
