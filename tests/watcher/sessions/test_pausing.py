"""Real signals to real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from watcher.sessions.rig import stopped, until

from slurm_colo.model import Role
from slurm_colo.watcher.apply.hold.base import Hold
from slurm_colo.watcher.apply.hold.signals import Signals
from slurm_colo.watcher.sessions import trainer as trainer_module

WATCHER = """
import asyncio, os, sys, pathlib
from watcher.sessions.rig import *
from slurm_colo.watcher.sessions import manager as keeper
from slurm_colo.watcher.apply.hold import holder

class Host:
    job_of = staticmethod(lambda pid: 2)
    set_summary = staticmethod(lambda *_: None)

async def main():
    keeper.Controller, holder.HUNG_S = Scripted, float(sys.argv[3])
    pids = frozenset({int(sys.argv[1])})
    async with Sessions(ControlSettings(), Host(), pathlib.Path(sys.argv[2])) as held:
        while line := await asyncio.to_thread(sys.stdin.readline):
            Scripted.paused = line == "pause\\n"
            held.sync([JobView(job_id=2, uid=0, gpu_uuids=("GPU-0",), options=Options(),
                              threads_pct=100, pids=pids, gpu_pids=pids)])
            print("done", flush=True)

asyncio.run(main())
"""


def pause(rig, script, trainer):
    script.paused = True
    rig.sync()
    until(lambda: stopped(trainer))


def halted(process):
    """Stopped, or about to be. SIGSTOP acts later than it is sent; SIGCONT acts at once."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    pending = int(status.partition("ShdPnd:")[2].split()[0], 16) >> (signal.SIGSTOP - 1) & 1
    return pending or stopped(process)


def test_only_a_trainers_gpu_processes_stop(rig, script):
    shell = rig.spawn("sh", "-c", "sleep 600; true")
    rig.add(3, shell.pid)
    rig.sync_until(lambda: Path(f"/proc/{shell.pid}/task/{shell.pid}/children").read_text())
    server = rig.trainer(4, role=Role.INFER)
    pause(rig, script, rig.trainer())
    assert not halted(shell)
    assert not halted(server)


def test_a_pid_that_is_not_the_jobs_is_left_alone(rig, script):
    script.paused = True
    rig.job_of = lambda pid: None
    assert not halted(rig.trainer())


@pytest.mark.parametrize("ending", ["decision", "job gone", "keeper left", "controller fault"])
def test_training_resumes(rig, script, ending):
    trainer = rig.trainer()
    pause(rig, script, trainer)
    if ending == "decision":
        script.paused = False
        rig.sync()
    elif ending == "job gone":
        rig.jobs.clear()
        rig.sync()
    elif ending == "keeper left":
        rig.stop_keeper()
    else:
        script.decide = lambda *_: 1 / 0
        rig.sync()
    assert not halted(trainer)


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_anothers_stop_is_never_undone(rig, script, first):
    trainer = rig.trainer()
    if first == "ours":
        pause(rig, script, trainer)
    trainer.send_signal(signal.SIGSTOP)
    pause(rig, script, trainer)
    script.paused = False
    rig.sync()
    rig.stop_keeper()
    assert stopped(trainer)


def test_a_cancelled_job_is_not_paused_again(rig, script):
    trainer = rig.trainer()
    pause(rig, script, trainer)
    trainer.send_signal(signal.SIGCONT)
    for script.paused in (False, True):
        rig.sync()
    assert not halted(trainer)


def test_many_threads_are_not_mistaken_for_a_resumed_process(rig):
    code = """
import hashlib, threading
def work():
    while True: hashlib.sha256(bytes(1 << 20))
for _ in range(4): threading.Thread(target=work).start()
print(flush=True)
"""
    child = rig.spawn(sys.executable, "-c", code, stdout=subprocess.PIPE)
    child.stdout.readline()
    process = Signals(child.pid)
    for turn in range(300):
        process.engage()
        assert {process.check() for _ in range(turn % 20 + 1)} == {Hold.KEPT}
        assert process.release() is Hold.KEPT
    process.close()


def test_paused_time_is_counted_credited_and_told(rig, script, monkeypatch):
    monkeypatch.setattr(trainer_module, "_UNCREDITED_S", 0.05)
    trainer = rig.trainer()
    assert rig.summaries == {}
    pause(rig, script, trainer)
    rig.sync_until(lambda: "time limit raised by 1 min" in rig.summaries.get(2, ""))
    assert rig.time_held[2].credited_min == 1
    assert rig.call(rig.keeper.paused_s, 2) > 0.05
    assert 0 < rig.call(rig.keeper.paused_pct, 2) <= 100


def test_a_new_watcher_carries_on_from_the_time_held_and_credited(rig, script):
    rig.time_held[2].held_s, rig.time_held[2].credited_min = 50, 1
    rig.trainer()
    rig.sync()
    assert rig.summaries[2].startswith("paused for 50.0 s")
    assert rig.time_held[2].credited_min == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_that_a_shell_passes_on_ends_the_pause(rig, script, number):
    code = f"import signal, time; signal.signal({number}, print); print(); time.sleep(600)"
    trainer = rig.spawn(sys.executable, "-u", "-c", code, stdout=subprocess.PIPE)
    trainer.stdout.readline()
    rig.add(2, trainer.pid)
    pause(rig, script, trainer)
    trainer.send_signal(number)
    assert trainer.stdout.readline().startswith(b"%d" % number)
    rig.sync()
    assert not halted(trainer)
    assert rig.time_held[2].held_s < rig.settings.max_pause_s


def test_no_hold_outlasts_the_samples(rig, script):
    trainer = rig.trainer()
    pause(rig, script, trainer)
    rig.call(rig.keeper.allow_holds_for, 0)
    until(lambda: not halted(trainer))
    rig.sync()
    assert not halted(trainer)
    assert rig.time_held[2].held_s < rig.settings.max_pause_s
    rig.call(rig.keeper.allow_holds_for, 600)
    pause(rig, script, trainer)


def start_watcher(rig, trainer, hung_s=600):
    rig.env["PYTHONPATH"] = os.pathsep.join(sys.path)
    arguments = str(trainer.pid), f"{rig.path}2", str(hung_s)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return rig.spawn(sys.executable, "-c", WATCHER, *arguments, **pipes)


def tell(watcher, line):
    print(line, file=watcher.stdin, flush=True)
    assert watcher.stdout.readline() == "done\n"


@pytest.mark.parametrize("fault, hung_s", [(signal.SIGKILL, 600), (signal.SIGSTOP, 2)])
def test_a_killed_or_hung_watcher_leaves_nothing_stopped(rig, fault, hung_s):
    trainer = rig.spawn("sleep", "600")
    watcher = start_watcher(rig, trainer, hung_s)
    tell(watcher, "pause")
    until(lambda: stopped(trainer))
    watcher.send_signal(fault)
    assert watcher.wait(60) == -signal.SIGKILL
    until(lambda: not stopped(trainer))


def test_a_killed_watcher_does_not_undo_a_suspend(rig):
    trainer = rig.spawn("sleep", "600")
    watcher = start_watcher(rig, trainer)
    tell(watcher, "pause")
    until(lambda: stopped(trainer))
    trainer.send_signal(signal.SIGSTOP)
    tell(watcher, "resume")
    watcher.kill()
    watcher.wait()
    assert stopped(trainer)
