"""What the watcher makes of the preload's counters and signals, and the benchmark of the bound."""

import pytest

from colo_bench.emulator.kernels import generated_step, read_steps, runs
from colo_bench.preload.queueing import Bench
from slurm_colo.config import ControlSettings
from slurm_colo.model import ColoError, Slo
from slurm_colo.sandbox.emulator.device import INFERENCE_WIDTH, Device
from slurm_colo.slo import Controller, Window
from slurm_colo.watcher.observe.pace import Pace, Work


def test_the_bound_leaves_milliseconds_queued_and_costs_little():
    """In virtual time, so the machine's load does not matter."""
    bench = Bench()
    with bench:
        [row] = bench.queueing({"generated": generated_step(seed=2)})
    assert row.signal_queued_ms > 50 and row.gate_queued_ms < 4
    assert row.idle_slo_cost_pct < 5 and row.no_slo_cost_pct < 1


def test_load_and_loss_are_measured_against_the_job_s_own_pace():
    pace = Pace()
    assert pace.measure(Work(0.5, 0.5), 1, 0, crowded=True) is None  # they may all be slowed
    assert pace.measure(Work(0.8, 0.8), 1, 0, crowded=False) == (80, 0)
    assert pace.measure(Work(0.4, 0.4), 1, 0.5, crowded=False) == (80, 0)
    assert pace.measure(Work(0.8, 0.95), 1, 0, crowded=True) == (80, 0)  # it had time to spare
    assert pace.measure(Work(0.6, 1), 1, 0, crowded=True) == pytest.approx((80, 0.25))
    assert pace.measure(Work(0.1, 0.12), 1, 0, crowded=True).lost_s == pytest.approx(0.02)
    assert pace.measure(Work(0.1, 0.1), 1, 0.9, crowded=False) == (None, 0)


def test_a_busy_signal_holds_training_but_is_no_latency():
    controller = Controller(ControlSettings())
    controller.add_slo(1, Slo(100, 99), 0)
    controller.set_trainer(2, 100, False, 0)
    for now_s, busy in enumerate([True, False, True, None]):
        controller.gpu_busy(1, busy)
        assert controller.decide(now_s).paused == bool(busy)
    assert controller.status(1, 4).state == "waiting" and not controller.attainment(1).requests
    controller.scraped(1, Window(10, 950, ((90, 0), (99, 10))), 5)
    for now_s, busy in enumerate([True, False], 5):
        controller.gpu_busy(1, busy)
        assert controller.decide(now_s).paused == busy


def test_long_blocks_delay_a_request_more_than_short_ones():
    ends_s = []
    for block_s in 5e-6, None, 1e-3:
        gpu = Device()
        gpu.launch(gpu.connect("mps"), 1, 1, block_s=block_s)
        gpu.launch(gpu.connect("mps"), 0.004, INFERENCE_WIDTH)
        ends_s.append(gpu.next_completion_s())
    assert 0.004 < ends_s[0] < ends_s[1] < ends_s[2]


def test_a_trace_is_read_and_joined_without_losing_work(tmp_path):
    with pytest.raises(ColoError, match="no CSV file"):
        read_steps(tmp_path)
    (tmp_path / "a.csv").write_text("Name,SM_usage,Duration\nx,160,300000\ny,20,5000\ny,0,5000\n")
    first, rest = runs(read_steps(tmp_path)["a"])
    assert first == pytest.approx((3e-4, 1, 1.5e-4)) and rest.work_s == pytest.approx(1e-5)
