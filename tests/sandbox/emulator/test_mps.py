import os
import signal

import psutil
import pytest
from sandbox.emulator.rig import CONTROL, UUIDS, wait_for

TRAIN = "train --seconds 999"
AS_ANOTHER_USER = """
import os
from slurm_colo.sandbox.emulator.cuda import Context
os.setuid(65534)
print(Context(), flush=True)
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a second uid needs root")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_daemon_from_start_to_quit(rig):
    pid = rig.start_mps()
    assert psutil.Process(pid).name().startswith("nvidia-cuda-mps")
    names = {"control", "control_privileged", "control_lock", "log", "nvidia-cuda-mps-control.pid"}
    assert {path.name for path in rig.pipe.iterdir()} == names
    rig.say("quit")
    assert rig.start_mps() != pid
    assert "Exit with status 0" in (rig.folder / "control.log").read_text()


def test_a_crashed_daemon_leaves_files_that_the_next_reclaims(rig):
    pid = rig.start_mps()
    job = rig.job(TRAIN)
    os.kill(pid, signal.SIGKILL)
    assert "806" in job.stderr.read()
    wait_for(lambda: has_ended(pid))
    assert (rig.pipe / "control").exists()
    assert "without MPS" in rig.job(TRAIN).greeting
    rig.start_mps()


def test_the_daemon_and_its_server_end_with_the_node(rig):
    daemon = rig.python(*CONTROL, "-f")
    assert "Starting control daemon" in daemon.stdout.readline()
    server_pid = int(rig.say(f"start_server -uid {os.geteuid()}\nget_server_list"))
    rig.server.kill()
    assert daemon.wait() == 0
    assert has_ended(server_pid)


def test_limits_are_fixed_at_start_and_only_go_lower(rig):
    rig.start_mps(CUDA_VISIBLE_DEVICES=UUIDS[1], CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="60")
    first = rig.job(TRAIN, CUDA_VISIBLE_DEVICES="0", CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="90")
    server = rig.say("get_server_list")
    assert f"({UUIDS[1]}), attached to MPS server {server}, 60% of threads" in first.greeting
    assert rig.say(f"get_client_list {server}") == str(first.pid)
    assert rig.say("ps").splitlines()[1].startswith(f"{first.pid} 0 {server} GPU-")
    second = rig.job(
        "train --mem 2G",
        CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="20",
        CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=f"{UUIDS[1]}=1024MB",
    )
    assert "20% of threads, memory limit 1 GiB" in second.greeting
    assert "CUDA out of memory" in second.stderr.read()
    assert "names no GPU" in rig.job(TRAIN, CUDA_VISIBLE_DEVICES=UUIDS[0]).greeting


def test_terminate_client_spares_the_neighbour_and_a_kill_does_not(rig):
    rig.set_faults("fault-on-kill")
    rig.start_mps()
    ended, neighbour = rig.job(TRAIN), rig.job(TRAIN)
    server = rig.say("get_server_list")
    assert rig.say(f"terminate_client {server} 1") == "Invalid process PID!"
    assert rig.say(f"terminate_client {server} {ended.pid}") == "0"
    assert "810" in ended.stderr.read()
    assert rig.say(f"get_server_status {server}") == "ACTIVE"
    assert rig.launch_and_signal(signal.SIGKILL).wait() == -signal.SIGKILL
    assert "807" in neighbour.stderr.read()
    assert rig.say(f"get_server_status {server}") == "FAULT"
    assert "807" in rig.job(TRAIN).greeting


def test_by_default_a_kill_harms_nobody(rig):
    rig.start_mps()
    assert rig.launch_and_signal(signal.SIGKILL).wait() == -signal.SIGKILL
    assert rig.job("train --steps 1").wait() == 0


def test_quit_waits_for_clients_unless_given_a_deadline(rig):
    rig.start_mps()
    job = rig.job(TRAIN)
    patient = rig.python(*CONTROL)
    print("quit", file=patient.stdin, flush=True)
    wait_for(lambda: "quitting" in rig.job("train --steps 1").greeting)
    assert (patient.poll(), job.poll()) == (None, None)
    patient.kill()
    patient.wait()
    rig.say("quit -t 0")
    assert job.wait() == 1


def test_faults_can_be_switched_on_and_off(rig):
    rig.set_faults("no-start")
    assert rig.control("", "-d")[0] == 1
    rig.set_faults("refuse")
    rig.start_mps()
    refusal = 1, "Cannot send command to MPS control daemon process"
    assert rig.control("ps") == refusal
    rig.set_faults("hang-terminate")

    def hung_call():
        """Tried anew if it is the probe that gets in first."""
        call = rig.python(*CONTROL)
        print("terminate_client 0 1", file=call.stdin, flush=True)
        wait_for(lambda: call.poll() is not None or rig.control("ps") == (0, ""))
        return call.poll() is None and call

    call = wait_for(hung_call)
    rig.set_faults("")
    assert call.communicate()[0].startswith("Server 0 not found\n")


@needs_root
def test_another_user_queues_until_the_first_has_left(rig):
    rig.start_mps()
    first = rig.job(TRAIN)
    old_server = rig.say("get_server_list")
    second = rig.python("-c", AS_ANOTHER_USER)
    wait_for(lambda: f"CLIENT {second.pid}" in (rig.folder / "control.log").read_text())
    assert rig.say(f"get_client_list {old_server}") == str(first.pid)
    first.terminate()
    greeting = second.stdout.readline()
    server = psutil.Process(int(rig.say("get_server_list")))
    assert f"MPS server {server.pid}" in greeting
    assert server.uids().real == 65534


@needs_root
def test_a_multiuser_server_takes_both_users_at_once(rig):
    rig.start_mps("-multiuser-server")
    rig.job(TRAIN)
    greeting = rig.python("-c", AS_ANOTHER_USER).stdout.readline()
    assert f"MPS server {rig.say('get_server_list')}" in greeting
