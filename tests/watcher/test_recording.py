import time

from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.daemon.problems import Problems
from slurm_colo.gpu.nvml import Reading
from slurm_colo.history.series import MAX_SAMPLES
from slurm_colo.watcher.observe import attribution
from slurm_colo.watcher.observe.recording import Recording


def test_readings_are_averaged_and_gaps_stay_unknown():
    recording = Recording(interval_s=2)
    for reading in [(0, 10, 100), (1, 30, 900), (2, None, None), (3, 50, 200), (8, 0, None)]:
        recording.add(*reading)
    assert (recording.util_pct, recording.peak_mem_mib) == ([20, 50, None, None], 900)


@given(st.integers(1, 30_000))
def test_a_long_run_stays_bounded_and_covers_its_time(elapsed_s):
    recording = Recording(interval_s=1)
    recording.add(elapsed_s, 40, None)
    assert len(recording.util_pct) < MAX_SAMPLES
    assert 0 <= elapsed_s - len(recording.util_pct) * recording.interval_s < recording.interval_s


def test_only_what_can_be_told_apart_is_a_jobs_own():
    # 10 and 11 are MPS clients, 9 is their server, and 20 runs without MPS.
    reading = Reading(90, 7000, {9: 30, 10: 1000, 11: None, 20: 500}, {9: 60, 20: 25})
    assert attribution.share_pct([reading], {10}, alone=True) == 90
    assert attribution.share_pct([reading], {10, 9}, alone=False) == 60
    assert attribution.share_pct([reading], {20}, alone=False) == 25
    assert attribution.share_pct([Reading(90, 7000, {10: 1000}, {})], {10}, alone=False) is None
    assert attribution.memory_mib(reading, {10, 20}, alone=False) == 1500
    assert attribution.memory_mib(reading, {10, 11}, alone=False) is None
    assert attribution.memory_mib(reading, {11}, alone=True) == 7000


def test_managed_memory_is_a_lone_jobs_though_nvml_lists_it_for_no_process():
    reading = Reading(90, 61000, {10: 500, 99: 1000}, {})
    assert attribution.memory_mib(reading, {10}, alone=True) == 60000


def test_a_clock_jump_is_logged_once(monkeypatch, caplog):
    problems, wall = Problems(), time.time
    problems.check_clock()
    assert problems.current() == {}
    monkeypatch.setattr(time, "time", lambda: wall() - 3600)
    problems.check_clock()
    problems.check_clock()
    assert "jumped by -3600 s" in problems.current()["clock"]
    assert len(caplog.records) == 1
