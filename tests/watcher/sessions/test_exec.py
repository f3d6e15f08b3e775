"""`colo exec` against the real keeper."""

import os
import signal
import subprocess
import sys

import pytest
from watcher.sessions.rig import COLO, family, stopped, until

TRAIN = """
import os, signal, sys, time
def save(signum, _):
    os.write(1, f"saved on {signal.Signals(signum).name}\\n".encode())
    if "stubborn" not in sys.argv: sys.exit(7)
for name in sys.argv[1:]:
    if name.startswith("SIG"): signal.signal(signal.Signals[name], save)
os.write(1, f"threads {os.environ['CUDA_MPS_ACTIVE_THREAD_PERCENTAGE']}\\n".encode())
while True: time.sleep(0.01)
"""
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
IN_A_SHELL = "sh", "-c", '"$@"; exit $?', "sh"


def start(rig, *words, options=(), wrapper=(), threads="100"):
    argv = *COLO, "exec", *options, "--", *wrapper, sys.executable, "-c", TRAIN, *words
    job = rig.spawn("sh", "-c", 'read go; exec "$@"', "sh", *argv, stdin=subprocess.PIPE, **PIPES)
    rig.add(2, job.pid)
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == f"threads {threads}\n"
    return job


def advise(rig, script, threads_pct):
    script.threads_pct = threads_pct
    rig.sync()


@pytest.mark.parametrize("wrapper", [(), IN_A_SHELL])
def test_a_paused_command_checkpoints_and_restarts(rig, script, wrapper):
    job = start(rig, "SIGUSR1", wrapper=wrapper)
    script.paused = True
    advise(rig, script, 40)
    assert job.stdout.readline() == "saved on SIGUSR1\n"
    script.paused = False
    assert job.stdout.readline() == "threads 40\n"
    assert rig.threads == {2: 40}
    assert not rig.alive_when_ended


def test_threads_come_back_when_the_advice_ends_but_never_past_the_users_own(rig, script):
    rig.trainer(threads_pct=60)
    for advice, expected in [(None, None), (80, 60), (30, 30), (None, 60)]:
        advise(rig, script, advice)
        assert rig.threads.get(2) == expected


def test_the_first_launch_takes_standing_advice(rig, script):
    script.threads_pct = 25
    assert start(rig, threads="25").poll() is None


def test_a_command_that_cannot_checkpoint_is_not_restarted(rig, script):
    job = start(rig)
    before = family(job.pid)
    advise(rig, script, 40)
    assert "not restarting with 40% of threads: no SIGUSR1 handler" in job.stderr.readline()
    assert family(job.pid) == before


def test_a_command_that_stays_after_its_checkpoint_is_ended_safely(rig, script):
    options = "--checkpoint-signal", "USR2", "--checkpoint-wait", "1"
    job = start(rig, "SIGUSR2", "stubborn", options=options)
    before = family(job.pid)
    advise(rig, script, 40)
    assert [job.stdout.readline() for _ in range(2)] == ["saved on SIGUSR2\n", "threads 40\n"]
    assert rig.alive_when_ended[2] == before - {job.pid}


def test_mps_ends_a_client_before_it_is_killed(rig):
    job = start(rig, options=["--ignore-term"], wrapper=IN_A_SHELL)
    before = family(job.pid)
    for pid in sorted(before, reverse=True):  # as proctrack/linuxproc does
        os.kill(pid, signal.SIGTERM)
    assert job.communicate(timeout=60) == ("", "")
    assert job.returncode == 128 + signal.SIGTERM
    assert rig.alive_when_ended[2] == before - {job.pid}


def test_a_paused_commands_term_handler_runs(rig, script):
    job = start(rig, "SIGTERM")
    script.paused = True
    rig.sync()
    until(lambda: any(stopped(pid) for pid in family(job.pid)))
    job.terminate()
    assert job.communicate(timeout=60)[0] == "saved on SIGTERM\n"
    assert job.returncode == 7


def test_other_signals_are_passed_on(rig):
    job = start(rig, "SIGUSR2")
    job.send_signal(signal.SIGUSR2)
    assert job.wait(60) == 7


@pytest.mark.parametrize("in_a_job", [True, False])
def test_exit_status_and_arguments_pass_without_a_watcher(tmp_path, in_a_job):
    def run(*argv):
        env = os.environ | ({"COLO_SOCKET": str(tmp_path / "none")} if in_a_job else {})
        return subprocess.run([*COLO, "exec", *argv], env=env, **PIPES)

    done = run("sh", "-c", 'yes -- "$1" | head -1; exit 3', "sh", "--help $x")
    assert (done.returncode, done.stdout, done.stderr) == (3, "--help $x\n", "")
    done = run("--", "no-such-command")
    assert done.returncode == 127
    assert "cannot run 'no-such-command'" in done.stderr
