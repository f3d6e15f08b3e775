import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.history.series import MAX_SAMPLES, known_mean, shorten, thin
from slurm_colo.model import ProfileKey, Run


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats(0, 100), min_size=1, max_size=200), st.integers(1, 40))
def test_shortening_keeps_the_mean_and_the_share_of_unknowns(series, length):
    short = shorten(series, length)
    assert len(short) == min(length, len(series))
    assert known_mean(short) == pytest.approx(known_mean(series), abs=1e-9)
    assert abs(short.count(None) - series.count(None) * len(short) / len(series)) < 1
    assert all(0 <= value <= 100 for value in short if value is not None)


def test_shortening_keeps_the_shape():
    assert shorten([10] * 30 + [None] * 30 + [90] * 30, 6) == [10, 10, None, None, 90, 90]


def test_a_thinned_run_covers_the_same_time():
    run = Run("1", ProfileKey(1, "a"), 0, 150_000, 15, [50.0] * 10_000, 100)
    short = thin(run)
    assert len(short.util_pct) == MAX_SAMPLES
    assert short.interval_s * MAX_SAMPLES == pytest.approx(150_000)
    assert thin(short) is short
