import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.sandbox.emulator.device import (
    INFERENCE_WIDTH,
    TRAINING_WIDTH,
    Device,
    OutOfMemoryError,
)


def latency_s(trainer_pct, trainer_server="mps"):
    gpu = Device()
    gpu.launch(gpu.connect(trainer_server, trainer_pct), 10, TRAINING_WIDTH)
    gpu.launch(gpu.connect("mps"), 0.04, INFERENCE_WIDTH)
    return gpu.next_completion_s()


def test_queued_work_runs_in_order_and_then_frees_the_device():
    gpu = Device()
    client = gpu.connect("mps")
    gpu.advance(1)
    gpu.launch(client, 0.25, 1, tag="a")
    gpu.launch(client, 0.5, 0, tag="b")
    assert gpu.advance(1.125) == []
    assert client.queued_s == 0.625
    assert gpu.advance(5) == [(client, "a", 1.25), (client, "b", 1.75)]
    assert (gpu.busy_s, client.done_s, gpu.next_completion_s()) == (0.75, 0.75, math.inf)


@pytest.mark.parametrize(
    ("server", "width", "expected_s"), [("mps", 1, 4), ("mps", 0, 1), (None, 1, 1)]
)
def test_a_cap_slows_only_wide_kernels_under_mps(server, width, expected_s):
    gpu = Device()
    gpu.launch(gpu.connect(server, threads_pct=25), 1, width)
    assert gpu.next_completion_s() == pytest.approx(expected_s)


def test_a_cap_on_training_lowers_inference_latency():
    assert 0.04 < latency_s(10) < latency_s(50) < latency_s(100)


def test_a_cap_frees_nothing_for_another_server():
    assert latency_s(10, "other") == latency_s(100, "other") == latency_s(100, None) > 0.08


def test_two_light_jobs_barely_slow_each_other():
    gpu = Device()
    periods_s = {gpu.connect("mps"): 0.010 / 0.3, gpu.connect("mps"): 0.010 / 0.4}
    due_s = dict.fromkeys(periods_s, 0.0)
    while gpu.now_s < 10:
        client = min(due_s, key=due_s.get)
        gpu.advance(due_s[client])
        if not client.queue:  # a batch that finds the last one unfinished is time lost
            gpu.launch(client, 0.010, TRAINING_WIDTH)
        due_s[client] += periods_s[client]
    assert [client.done_s for client in periods_s] == pytest.approx([3, 4], rel=0.02)


def test_memory_is_bound_by_the_limit_and_by_the_device():
    gpu = Device(memory_mib=100)
    limited, free = gpu.connect("mps", limit_mib=30), gpu.connect(None, limit_mib=1)
    gpu.allocate(limited, 30)
    for client, mib in (limited, 1), (free, 71):
        with pytest.raises(OutOfMemoryError):
            gpu.allocate(client, mib)
    gpu.disconnect(limited)
    gpu.allocate(free, 100)
    assert gpu.used_mib == 100


def test_a_client_that_leaves_takes_its_queue_along():
    gpu = Device()
    leaver, stayer = gpu.connect("a"), gpu.connect("b")
    gpu.launch(leaver, 5, 1)
    gpu.launch(stayer, 1, 1)
    gpu.disconnect(leaver)
    assert gpu.advance(9) == [(stayer, None, 1)]


@pytest.mark.parametrize(("work_s", "width"), [(-1, 1), (math.nan, 1), (math.inf, 1), (1, 2)])
def test_impossible_launches_are_refused(work_s, width):
    gpu = Device()
    with pytest.raises(ValueError, match="no launch"):
        gpu.launch(gpu.connect(None), work_s, width)


clients = st.tuples(st.sampled_from(["a", "b", None]), st.integers(1, 100), st.floats(0, 1))
launches = st.tuples(st.integers(0, 7), st.floats(0, 1), st.floats(0, 0.5))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(clients, min_size=1, max_size=8), st.lists(launches), st.sampled_from([0, 1e8]))
def test_all_work_ends_and_none_comes_from_nowhere(specs, script, start_s):
    gpu = Device()
    gpu.advance(start_s)
    widths = {gpu.connect(server, pct): width for server, pct, width in specs}
    done = []
    for index, work_s, gap_s in script:
        client = gpu.clients[index % len(specs)]
        gpu.launch(client, work_s, widths[client], tag=gpu.now_s + work_s)
        done += gpu.advance(gpu.now_s + gap_s)
    done += gpu.advance(gpu.now_s + 1e6)
    assert len(done) == len(script)
    assert all(launch.time_s >= launch.tag - 1e-5 for launch in done)  # never faster than alone
    assert sum(c.done_s for c in widths) == pytest.approx(sum(s[1] for s in script), abs=1e-5)
    assert sum(c.done_s * width for c, width in widths.items()) <= gpu.busy_s + 1e-5
    assert sum(gpu.server_busy_s.values()) == pytest.approx(gpu.busy_s)
