"""The whole orchestration on the emulated GPU, with the real MPS driver code and SLO loop."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from sandbox.emulator.rig import UUIDS, wait_for


def verdicts(results):
    return {name: result["verdict"] for name, result in results.items()}


def test_a_sound_gpu_passes(machine):
    results = machine.check("kernels attach threads memory termination")
    assert set(verdicts(results).values()) == {"pass"}, results
    assert results["kernels"]["figures"] == {"sms": 108, "kernel_ms": 2}
    assert all(results["attach"]["figures"].values())
    assert results["threads"]["figures"]["slowdown"] == 4
    assert results["memory"]["figures"]["allocated_mib"] == 2048
    assert results["memory"]["figures"]["created_mib"] == 2048
    replies = "\n".join(results["attach"]["replies"])
    assert "get_client_list" in replies and "open the GPU" in replies


def test_a_limit_that_cumemcreate_escapes_fails(machine):
    result = machine.check("memory", "creates-past-limits")["memory"]
    assert result["verdict"] == "fail" and "cuMemCreate" in result["reason"]


def test_without_mps_the_rest_is_measured(machine):
    """These two verdicts depend on the machine's load, so only the measuring is tested."""
    machine.mps_control.unlink()
    results = machine.check("attach threads memory pause slo two-users termination")
    pause, slo = results.pop("pause"), results.pop("slo")
    assert set(verdicts(results).values()) == {"not run"}
    assert all("is not on PATH" in result["reason"] for result in results.values())
    assert "without MPS" in pause["reason"] and "without MPS" in slo["reason"]
    assert 0 <= pause["figures"]["run_on_20_ms"] <= 20
    assert 0 <= pause["figures"]["run_on_200_ms"] <= 200
    for trial in "uncontrolled", "gpucolo", "auto":
        assert slo["figures"][f"{trial}_p99_ms"] >= 20
        assert slo["figures"][f"{trial}_training_speed"] >= 0


def test_the_surveys_measure_or_say_why_not(machine):
    results = machine.check("priority utilization private-shm checkpoint")
    assert all(slowdown > 0 for slowdown in results["priority"]["figures"].values())
    assert "of lower priority" in results["priority"]["reason"]
    shares = results["utilization"]["figures"]
    assert shares["server_pct"] > 0 and shares["busy_pct"] is shares["idle_pct"] is None
    shm, checkpoint = results["private-shm"], results["checkpoint"]
    assert shm["verdict"] == "pass" or "`unshare` cannot" in shm["reason"], shm
    assert checkpoint["verdict"] == "not run" and "no Lock" in checkpoint["reason"]


def test_an_old_driver_is_not_asked_for_priorities_or_checkpoints(machine):
    for result in machine.check("priority cgroup-limit checkpoint", "old-driver").values():
        assert result["verdict"] == "not run"
        assert "this has 12.0" in result["reason"] or "this is 580" in result["reason"]


@pytest.mark.parametrize(("broken", "verdict"), [("", "pass"), ("Restore", "fail")])
def test_a_checkpoint_must_be_restored(machine, broken, verdict):
    result = machine.check("checkpoint", f"pretends-to-checkpoint {broken}")["checkpoint"]
    assert (result["verdict"], result["figures"]["freed_mib"]) == (verdict, 0)


def test_two_users(machine):
    result = machine.check("two-users")["two-users"]
    if os.geteuid():
        assert result["verdict"] == "not run" and "sudo" in result["reason"]
    elif "can run this installation" in result["reason"]:
        pytest.skip(result["reason"])
    else:
        assert result["verdict"] == "pass" and "root and nobody" in result["reason"], result


def test_limits_that_do_not_hold_fail(machine):
    results = machine.check("threads memory", flaws="ignores-limits")
    assert verdicts(results) == {"threads": "fail", "memory": "fail"}
    assert results["memory"]["figures"]["allocated_mib"] > 2048
    assert any("control.log" in line for line in results["threads"]["log"])


@pytest.mark.parametrize("flaws", ["misses-daemon", "misses-daemon old-driver"])
def test_a_client_that_misses_the_daemon_fails(machine, flaws):
    results = machine.check("attach memory", flaws)
    assert verdicts(results) == {"attach": "fail", "memory": "not run"}
    assert "without its MPS daemon" in results["attach"]["reason"]


def test_for_an_old_driver_the_daemon_is_the_witness(machine):
    result = machine.check("attach", "old-driver")["attach"]
    assert (result["verdict"], result["figures"]["client_says"]) == ("pass", None)


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [("no-start", "attach", "did not start"), ("hang-terminate", "termination", "hangs")],
)
def test_a_broken_daemon_fails_and_is_removed(machine, fault, check, words):
    machine.set_faults(fault)
    result = machine.check(check)[check]
    assert result["verdict"] == "fail" and words in result["reason"]


@pytest.mark.parametrize(
    ("flaws", "check", "words"),
    [("hangs", "kernels=0.2", "before the deadline"), ("crashes", "kernels", "status -9")],
)
def test_without_a_working_kernel_nothing_passes(machine, flaws, check, words):
    results = machine.check(f"{check} attach", flaws)
    assert verdicts(results) == {"kernels": "fail", "attach": "not run"}
    assert words in results["kernels"]["reason"]


def test_it_steps_aside_when_another_job_arrives(machine):
    selftest = machine.begin("threads memory", "hangs")
    worker = wait_for(lambda: workers(machine))[0]
    job = machine.job("train --seconds 300", CUDA_VISIBLE_DEVICES=UUIDS[1])
    worker.kill()
    result = machine.results(selftest)["memory"]
    assert result["verdict"] == "not run" and f"pid {job.pid} is now using" in result["reason"]
    assert job.poll() is None
    job.kill()


def workers(machine, status=None):
    found = []
    for process in machine.strays():
        with suppress(psutil.Error):
            if "emulated_worker" in str(process.cmdline()) and status in (None, process.status()):
                found.append(process)
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ended_during_a_pause_it_leaves_nothing(machine, number):
    selftest = machine.begin("pause termination")
    stopped = wait_for(lambda: workers(machine, psutil.STATUS_STOPPED))[0]
    pipes = Path(stopped.environ()["CUDA_MPS_PIPE_DIRECTORY"])
    selftest.send_signal(number)
    if number == signal.SIGINT:
        assert machine.results(selftest)["termination"]["reason"] == "interrupted"
    machine.wait_until_clean()
    assert not pipes.parent.exists()


def test_killed_it_leaves_no_hung_worker(machine):
    selftest = machine.begin("kernels", "hangs")
    wait_for(lambda: workers(machine))
    selftest.kill()
    machine.wait_until_clean()
