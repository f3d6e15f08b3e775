"""The gate, the bound, the counters and the busy signal, in real processes."""

import os
import signal
import socket
from contextlib import closing

import pytest
from watcher.sessions.rig import stopped, until

from slurm_colo.model import Role, Slo
from slurm_colo.watcher.apply.hold.base import Hold

SERVER = {"role": Role.INFER, "slo": Slo(100, 99)}


@pytest.fixture
def program(rig):
    running = rig.program()
    assert running("launch()") == 0
    return running


@pytest.fixture
def gate(rig, program):
    with closing(rig.registry.gate(1, program.pid)) as method:
        yield method


def held(program, gate):
    """Renews the gate meanwhile, as the watcher's patrol does."""
    return all(gate.check() is Hold.KEPT and program.waits(0.1) for _ in range(3))


@pytest.mark.parametrize(
    "work",
    [
        "launch()",
        "call('cuLaunchKernel_ptsz', *[0] * 11)",
        "cuda.cuLaunchKernelEx(bytes(64), KERNEL, None, None)",
        "call('cuGraphLaunch', 7, 0)",
        "call('cuMemcpyHtoDAsync_v2', 7, 7, 7, 0)",
        "call('cuMemcpyHtoD_v2', 7, 7, 7)",
        "call('cuMemsetD8Async_ptsz', 7, 7, 7, 0)",
        "call('cuMemcpyBatchAsync_v2', *[0] * 8)",
    ],
)
def test_work_waits_at_the_gate_and_the_process_is_not_stopped(program, gate, work):
    assert gate.engage() is Hold.KEPT
    assert program("1 + 1") == 2
    program.begin(work)
    assert held(program, gate) and not stopped(program)
    gate.release()
    assert program.result() == 0
    assert program("cuda.double_launches()") == 2


def test_a_gate_that_nobody_renews_opens_and_stays_open(program, gate):
    gate.engage()
    assert program("launch(1000)") == 0
    gate.check()
    program.begin("launch()")
    assert held(program, gate)


@pytest.mark.parametrize(
    "work",
    [
        "launch(function=COLLECTIVE)",
        "launch(function=b'_ZN4vllm26cross_device_reduce_1stageI6__halfLi2EEEv')",
        "launch(function=b'one_shot_all_reduce_kernel')",
        "call('cuStreamWriteValue32_v2', 0, 7, 1, 0)",
    ],
)
def test_what_another_gpu_spins_for_passes(program, gate, work):
    gate.engage()
    program.begin(work)
    assert program.result() == 0
    program.begin("launch()")  # had the collective waited out the gate, this would pass too
    assert program.waits()


def test_a_signal_reaches_a_program_that_waits(program, gate):
    gate.engage()
    program.begin("launch()")
    until(lambda: gate.check() and (program.send_signal(signal.SIGUSR1) or not program.waits(0.05)))
    assert program.result() == 0


def test_a_process_that_has_launched_nothing_through_us_is_stopped_instead(rig):
    program = rig.program()
    with closing(rig.registry.gate(1, program.pid)) as gate:
        gate.engage()
        until(lambda: stopped(program))
    assert program("launch()") == 0


def test_a_process_on_a_terminal_is_gated_but_never_stopped(rig):
    program, (outer, inner) = rig.program(), os.openpty()
    rig.callback(os.close, outer), rig.callback(os.close, inner)
    program(f"os.open({os.ttyname(inner)!r}, os.O_RDWR)")  # it leads a session, so that is its own
    with closing(rig.registry.gate(1, program.pid)) as gate:
        assert gate.engage() is Hold.LOST and program("launch()") == 0
        gate.engage()
        program.begin("launch()")
        assert held(program, gate)


def test_a_new_watcher_finds_the_process_and_its_memory(rig):
    first = rig.program(COLO_MEM_CAP_MIB="10240")
    assert first("launch(), bool(allocate(6))") == (0, True)
    rig.call(rig.registry.close)
    assert first("launch(100)") == 0
    rig.start_watcher()
    until(lambda: first("launch()") == 0 and rig.registry.governs(1, {first.pid}))
    assert rig.program(COLO_MEM_CAP_MIB="10240")("allocate(6)") is None


def test_without_a_watcher_or_with_a_mute_one_the_program_runs(rig, tmp_path):
    assert rig.program(COLO_PRELOAD_SOCKET=f"{rig.path}.none")("launch(100)") == 0
    assert rig.program(COLO_PRELOAD_SOCKET="/" * 500)("launch(100)") == 0
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mute:
        mute.bind(f"{rig.path}.mute")
        mute.listen()
        assert rig.program(COLO_PRELOAD_SOCKET=f"{rig.path}.mute")("launch(100)") == 0


def test_a_forked_child_is_not_governed_and_leaves_its_parent_so(program, gate):
    assert program("in_child(lambda: launch(10))") == 0
    gate.engage()
    program.begin("launch()")
    assert held(program, gate)


def test_a_program_may_close_our_descriptor_and_use_its_number(rig, program, tmp_path):
    path = tmp_path / "data"
    program(f"os.closerange(3, 99), (file := os.open('{path}', os.O_CREAT | os.O_WRONLY))")
    until(lambda: not rig.registry.governs(1, {program.pid}))
    until(lambda: program("launch()") == 0 and rig.registry.governs(1, {program.pid}))
    assert program("os.write(file, b'kept')") == 4
    assert path.read_bytes() == b"kept"


def test_work_is_counted_for_its_job(rig, program):
    other = rig.program(job_id=2)
    program("launch(9)"), other("launch()")
    rig.registry.take_work(1)
    program("launch(200), call('cuMemcpyHtoDAsync_v2', 7, 7, 7, 0)"), other("launch(50)")
    assert rig.registry.take_work(1) == pytest.approx((0.1, 0.1), rel=1e-3)  # over two GPUs
    assert rig.registry.take_work(1) == (0, 0)


def test_a_stalled_gpu_does_not_hang_a_bounded_program(rig, program):
    rig.add_job(2, **SERVER)
    assert program("launch(9), cuda.double_stall(1), launch(5000)") == (0, 1, 0)


def test_a_program_may_exit_from_inside_one_of_our_calls(program):
    program.begin("cuda.double_stall(2), launch(5000)")
    assert program.wait() == 7


def test_no_event_is_touched_in_a_capture_or_after_its_context(rig, program):
    rig.add_job(2, **SERVER)
    capture = "call('cuStreamBeginCapture_v2', 7, 0), launch(500), call('cuStreamEndCapture', 7, 0)"
    assert program(f"launch(50), {capture}, launch(50)") == (0,) * 5
    for ending in "'cuCtxDestroy_v2', 0x100", "'cuDevicePrimaryCtxReset_v2', 0":
        assert program(f"call({ending}), launch(500)") == (0, 0)


def test_no_event_joins_a_capture_that_began_in_an_unknown_way(rig, program):
    rig.add_job(2, **SERVER)
    assert program("launch(50), cuda.double_capture(1), launch(500)") == (0, 1, 0)


def test_a_thread_that_one_gpu_blocks_keeps_none_from_the_other(program):
    records = program("cuda.double_records()")
    program("cuda.double_stall(3), in_thread(lambda: new_kernels(1))")
    until(lambda: program("cuda.double_records()") > records)
    assert program("cuda.double_choose(1), launch(1, COLLECTIVE), launch(500)") == (1, 0, 0)
    assert program("bool(allocate(1))")


@pytest.mark.parametrize("bounded", [False, True])
def test_our_events_hardly_fill_the_queue_of_a_gpu_that_awaits_another(rig, program, bounded):
    if bounded:
        rig.add_job(2, **SERVER)
    program("cuda.double_stall(1), launch(1, COLLECTIVE), new_kernels(900)")
    assert program("cuda.double_records()") <= 24


def test_what_a_kernel_awaits_from_the_host_is_not_held(program, gate):
    program("launch(function=b'DelayKernel')")
    gate.engage()
    program.begin("launch(10)")
    assert program.result() == 0
    program.begin("launch(100)")  # had those waited out the gate, these would pass too
    assert held(program, gate)


def test_a_server_is_busy_until_its_work_is_done(rig, program):
    rig.add_job(2, **SERVER)
    server = rig.program(job_id=2)
    server("cuda.double_stall(1), launch()")
    until(lambda: rig.signals)
    assert server.waits(0.1) and rig.signals == [(2, True)]
    server("cuda.double_stall(0)")
    until(lambda: rig.signals == [(2, True), (2, False)])
    server("cuda.double_stall(1), launch(5)")
    until(lambda: len(rig.signals) == 3)
    server.kill()
    until(lambda: rig.signals == [(2, True), (2, False), (2, True), (2, None)])
