import numpy as np
import pytest
from placement.placing import GIB, SHARING, declared, fleet_of, joins, recorded, run, wave

from slurm_colo.model import Options
from slurm_colo.placement import Demand, build_profile
from slurm_colo.placement.joint import expected_slowdown


def paper_series(first, mean, peak, pattern):
    """The paper gives figures, not series. The peak goes in the warm-up, the pattern after it."""
    steady = mean + 12 * pattern
    rest = (mean * 16 - first - peak) / 14
    return [first, peak, *[rest] * 14, *steady, mean]


def test_the_worked_example_of_corrgpu():
    sine, cosine = (wave(0, 1, 47, period=47, phase=phase) for phase in (0, 0.25))
    one = paper_series(80, 41.36, 80.8, sine)
    two = paper_series(25, 41.92, 61.8, -0.8 * sine + 0.6 * cosine)
    assert (np.mean(one), np.mean(two)) == pytest.approx((41.36, 41.92))
    assert (max(one), max(two)) == (80.8, 61.8)

    def decide(policy):
        return fleet_of(recorded(one), policy=policy).decide(recorded(two))

    assert decide("corrgpu").gpu == 0
    assert decide("corrgpu").correlation == pytest.approx(-0.8)
    assert (decide("peak").gpu, decide("first").gpu) == (1, 1)
    assert "143%" in decide("peak").reason
    assert "105%" in decide("first").reason


def test_corrgpu_refuses_by_alpha_and_says_so():
    job = recorded(wave(30, 20))
    decision = fleet_of(job, policy="corrgpu").decide(job)
    assert (decision.action, decision.reason) == ("open", "correlation 1.00 is not under 0")
    sixty_degrees_apart = recorded(wave(30, 20, phase=1 / 6))
    assert not joins(job, sixty_degrees_apart, policy="corrgpu", alpha=0.4)
    assert joins(job, sixty_degrees_apart, policy="corrgpu", alpha=0.6)


def test_algorithm_1_as_printed_ignores_size():
    pair = recorded(wave(80, 20)), recorded(wave(80, 20, phase=0.5))
    assert not joins(*pair, policy="corrgpu")
    assert joins(*pair, policy="corrgpu", q_pct=170)
    assert joins(*pair, policy="corrgpu", mean_test=False)


def test_corrgpu_takes_the_lowest_correlation_then_the_lowest_mean():
    fleet = fleet_of(declared(40), policy="corrgpu", gpus=4)
    fleet.add("lighter", 1, declared(20))
    job = recorded(wave(30, 20))
    assert fleet.decide(job).gpu == 1
    fleet.add("somewhat opposed", 2, recorded(wave(30, 20, phase=0.35)))
    fleet.add("opposed", 3, recorded(wave(50, 20, phase=0.5)))
    assert fleet.decide(job).gpu == 3


def test_correlation_is_with_where_the_tenant_has_got_to():
    job = recorded(wave(30, 20))
    fleet = fleet_of(policy="corrgpu")
    fleet.add("half a period in", 0, job, run=run(wave(30, 20, samples=8)))
    assert fleet.decide(job).correlation == pytest.approx(-1)


@pytest.mark.parametrize("policy", ["joint", "corrgpu"])
@pytest.mark.parametrize("seed", range(20))
def test_short_steady_jobs_share_despite_noise_and_warm_up(policy, seed):
    random = np.random.default_rng(seed)

    def steady(level):
        noise = random.normal(0, 3, random.integers(7, 28))
        return recorded([0, level / 2, *(level + noise).clip(0, 100), 4], interval_s=2)

    one, two = steady(30), steady(30)
    decision = fleet_of(one, policy=policy).decide(two)
    assert (decision.action, decision.correlation) == ("join", None)
    assert not joins(steady(90), one, two, policy=policy)


@pytest.mark.parametrize("policy", SHARING)
def test_declared_loads_share_when_they_fit(policy):
    assert joins(declared(30), declared(30), policy=policy)
    decision = fleet_of(declared(70), policy=policy).decide(declared(70))
    assert decision.action == "open"
    assert "140%" in decision.reason


def test_exclusive_never_shares():
    assert not joins(declared(1), declared(1), policy="exclusive")


def test_cbp_sizes_jobs_at_their_80th_percentile_and_tolerates_some_correlation():
    rare_spikes = recorded(([20] * 9 + [100]) * 6)
    assert joins(declared(70), rare_spikes, policy="cbp")
    assert not joins(declared(70), rare_spikes, policy="peak")
    assert joins(recorded(wave(20, 15)), recorded(wave(20, 15, phase=0.2)), policy="cbp")
    assert not joins(recorded(wave(20, 15)), recorded(wave(20, 15)), policy="cbp")


@pytest.mark.parametrize(
    ("policy", "so_far", "action"),
    [
        ("cbp", [90] * 60 + [5] * 40, "open"),
        ("pp", [90] * 60 + [5] * 40, "join"),
        ("pp", [5] * 60 + [90] * 40, "open"),
        ("pp", [60, 5] * 50, "open"),
    ],
)
def test_pp_admits_into_a_lull_that_tends_to_last(policy, so_far, action):
    fleet = fleet_of(policy=policy)
    fleet.add("1", 0, recorded(so_far), run=run(so_far))
    assert fleet.decide(declared(60)).action == action


def test_joint_weighs_size_where_pearson_does_not():
    small = recorded(wave(6, 5))
    assert joins(small, small)
    assert not joins(small, small, policy="corrgpu")
    assert not joins(recorded(wave(90, 10)), recorded(wave(90, 10, phase=0.5)))


def test_joint_honours_the_slowdown_of_newcomer_and_tenant():
    assert joins(declared(60), declared(65))
    assert not joins(declared(60, slowdown=1.1), declared(65))
    assert not joins(declared(60), declared(65, slowdown=1.1))
    assert not joins(declared(100, slowdown=2), declared(100))
    assert joins(declared(100, slowdown=2), declared(100, slowdown=2))
    assert joins(declared(50, slowdown=1), declared(50, slowdown=1))


def test_joint_counts_bursts():
    bursty = recorded([100, 100, 100, 0, 0] * 20)
    assert joins(declared(60), declared(60))
    assert not joins(bursty, bursty)


def test_joint_sees_correlation_by_the_time_of_day_whenever_the_runs_started():
    def service(busiest_hour, started_hour):
        hours = started_hour + np.arange(96) / 4
        load = 50 + 45 * np.cos((hours - busiest_hour) * np.pi / 12)
        profile = build_profile([run(load, interval_s=900, started_s=started_hour * 3600)])
        return Demand.of(Options(slowdown=1.15), profile)

    assert joins(service(0, started_hour=0), service(12, started_hour=12))
    assert not joins(service(12, started_hour=0), service(12, started_hour=12))


def test_joint_prefers_neighbours_that_stay_as_long():
    fleet = fleet_of(recorded([30] * 40))
    fleet.add("long", 1, recorded([30] * 1000))
    assert fleet.decide(recorded([30] * 900)).gpu == 1


def test_joint_prefers_the_tighter_fit():
    fleet = fleet_of(declared(30))
    fleet.add("large", 1, declared(30, mem_mib=60 * GIB))
    assert fleet.decide(declared(30)).gpu == 1


@pytest.mark.parametrize("means", [(0.1, 0.97), (0.5, 0.5), (0.1,) * 9, (0.3, 0.3, 0.6)])
@pytest.mark.parametrize("burstiness", [0, 0.5, 1])
def test_the_slowdown_formula_is_close_to_sampling(means, burstiness):
    means = np.array(means)
    on = np.random.default_rng(0).random((50_000, means.size)) < means
    loads = burstiness * on + (1 - burstiness) * means
    sampled = np.maximum(loads.sum(axis=1), 1).mean()
    formula = expected_slowdown(means.sum(), loads.var(axis=0).sum(), np.prod(1 - means))
    assert formula == pytest.approx(sampled, abs=0.04)
