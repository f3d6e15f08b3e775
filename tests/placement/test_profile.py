import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement.placing import GIB, run, wave

from slurm_colo.model import Options
from slurm_colo.placement import Demand, build_profile
from slurm_colo.placement.profile import MAX_RUNS, POINTS


def test_no_runs_make_no_profile():
    assert build_profile([]) is None


@pytest.mark.parametrize(("interval_s", "warmup", "steady"), [(15, 20, 200), (2, 2, 8)])
def test_warm_up_is_left_out_of_the_mean_at_any_time_scale(interval_s, warmup, steady):
    load = build_profile([run([0] * warmup + [80] * steady + [0], interval_s)]).load
    assert (load.first, load.mean, load.shape) == (0, pytest.approx(0.8), None)


def test_a_slow_start_and_exit_do_not_make_a_short_steady_run_vary():
    load = build_profile([run([0, 0, 0, 0, 12, 30, 31, 29, 30, 30, 9, 0, 0], interval_s=2)]).load
    assert (load.mean, load.shape) == (pytest.approx(0.3), None)


def test_unknown_samples_are_not_idle():
    assert build_profile([run([60] * 50 + [None] * 50)]).load.mean == pytest.approx(0.6)
    assert build_profile([run([60, None] * 50, source="import")]).load.mean == pytest.approx(0.6)


def test_a_run_with_no_known_sample_still_gives_its_memory():
    demand = Demand.of(Options(), build_profile([run([None] * 50)]))
    assert (demand.load_known, demand.load.mean) == (False, 1)
    assert 4 * GIB < demand.memory_mib < 5 * GIB


@pytest.mark.parametrize(("peak_mib", "memory_mib"), [(None, None), (0, 256)])
def test_unknown_memory_is_not_zero_and_zero_is_small(peak_mib, memory_mib):
    assert build_profile([run([50] * 50, peak_mem_mib=peak_mib)]).memory_mib == memory_mib


@pytest.mark.parametrize(
    ("peaks_gib", "memory_gib"), [([10, 10, 60], 66), ([10, 60, 10], 11), ([60, 50, 10, 10], 55)]
)
def test_one_large_run_does_not_inflate_all_later_ones(peaks_gib, memory_gib):
    runs = [run([50], peak_mem_mib=gib * GIB, started_s=at) for at, gib in enumerate(peaks_gib)]
    assert build_profile(runs).memory_mib == memory_gib * GIB


def test_recent_runs_weigh_more_in_whatever_order_they_come():
    runs = [run([80 if day >= 10 else 20] * 50, started_s=day * 86400) for day in range(20)]
    assert build_profile(runs).load.mean == build_profile(runs[::-1]).load.mean > 0.6


def test_the_shape_survives_different_sampling_intervals():
    coarse = run([10] * 200 + [90] * 200, interval_s=15, started_s=1)
    fine = run([10] * 1500 + [90] * 1500, interval_s=2)
    load = build_profile([coarse, fine]).load
    assert load.shape[int(2000 / load.step_s)] == pytest.approx(0.1)
    assert load.shape[int(4000 / load.step_s)] == pytest.approx(0.9)


def test_size_is_bounded():
    profile = build_profile([run(wave(50, 40, 3000), started_s=n) for n in range(MAX_RUNS + 5)])
    assert (profile.durations_s.size, profile.load.shape.size) == (MAX_RUNS, POINTS)


def test_other_arguments_widen_both_margins():
    runs = [run([50] * 50, peak_mem_mib=10 * GIB)]
    same, similar = build_profile(runs), build_profile(runs, similar=True)
    assert (same.memory_mib, similar.memory_mib) == (11 * GIB, 13 * GIB)
    assert (same.load.mean, similar.load.mean) == pytest.approx((0.5, 0.6))


@pytest.mark.parametrize(
    ("count", "similar", "safe_gib"), [(1, False, 6), (1, True, 32), (2, True, 12), (3, True, 6)]
)
def test_a_running_job_is_trusted_no_more_than_a_finished_one(count, similar, safe_gib):
    runs = [run([50] * 50, peak_mem_mib=4 * GIB)] * count
    assert build_profile(runs, similar=similar, running=True).safe_memory_mib == safe_gib * GIB


def test_a_running_job_that_has_not_opened_its_gpu_gives_no_safe_size():
    runs = [run([0] * 5000, peak_mem_mib=0)]
    assert build_profile(runs).safe_memory_mib == 256
    assert build_profile(runs, running=True).safe_memory_mib is None


def test_running_out_of_memory_earns_more_room_and_says_why():
    profile = build_profile([run([50] * 5, out_of_memory_mib=8 * GIB)])
    demand = Demand.of(Options(), profile)
    assert demand.memory_mib == 12 * GIB
    assert "ran out of GPU memory with 8 GiB" in demand.note
    assert "12 GiB" in demand.note

    limited = Demand.of(Options(mem_mib=8 * GIB), profile)
    assert limited.memory_mib == 8 * GIB
    assert "--colo-mem" in limited.note
    assert Demand.of(Options(mem_mib=16 * GIB), profile).note is None


def test_what_is_declared_goes_before_the_history():
    demand = Demand.of(Options(mem_mib=GIB, util_pct=0), build_profile([run([90] * 50)]))
    assert (demand.memory_mib, demand.load.mean, demand.load_known) == (GIB, 0, True)


_RUNS = st.builds(
    run,
    st.lists(st.none() | st.floats(0, 100), max_size=150),
    interval_s=st.floats(0.1, 3600),
    peak_mem_mib=st.none() | st.integers(0, 10**6),
    started_s=st.floats(0, 2e9),
)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(_RUNS, min_size=1, max_size=4), st.booleans())
def test_any_runs_give_a_sound_profile(runs, similar):
    profile = build_profile(runs, similar=similar)
    assert (profile.memory_mib or 0) >= (
        max(runs, key=lambda each: each.started_s).peak_mem_mib or 0
    )
    assert profile.load or all(None in each.util_pct or not each.util_pct for each in runs)
    if load := profile.load:
        assert 0 <= load.mean <= load.peak + 1e-9 <= 1 + 1e-9
        assert np.isfinite([load.variance, load.doubt, load.p80, load.first]).all()


@pytest.mark.parametrize(
    ("util_pct", "mean_pct"),
    [
        ([0, 0] + [None] * 98, None),
        ([0] * 40 + [None] * 60, None),
        ([0, 3, None] * 40, None),
        ([0] * 30 + [95, 95] + [None, 0] * 100, 95),
        ([90, 0] * 20 + [90] + [None, 0] * 100, 46),
        ([40, 50, None, None, None] * 20, None),
        ([0] * 80 + [None] * 20, 0),
        ([0] * 50 + [None] + [0] * 50, 0),
    ],
)
def test_the_idle_moments_of_a_run_that_shared_do_not_stand_for_all_of_it(util_pct, mean_pct):
    load = build_profile([run(util_pct)]).load
    assert (load and 100 * load.mean) == pytest.approx(mean_pct, abs=3)
