from slurm_colo.daemon.rate_limit import RateLimit


def test_it_allows_a_burst_and_then_its_rate_and_saves_up_no_more_than_a_burst():
    limit = RateLimit(per_s=2, at_once=3)
    granted = [sum(limit.take(now_s) for _ in range(10)) for now_s in (0, 0.25, 1, 1000)]
    assert granted == [3, 0, 2, 3]
