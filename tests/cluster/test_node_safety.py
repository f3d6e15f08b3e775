"""Everyday things that users and admins do to running jobs, none of which may harm another."""

import json
import os
import re
import shutil
import subprocess

import psutil
import pytest

from slurm_colo.sandbox.tools import build_library
from slurm_colo.sandbox.traffic import Traffic, free_port

SMALL = "--colo --colo-mem=8G --colo-util=10 -w n1"
TOGETHER = f"{SMALL} --colo-mps=shared"
TRAIN = "colo emulate train --util 10 --mem 4G --seconds 300"
# Queues a long kernel, and does not mind SIGTERM.
STUBBORN = """
import signal, time
from slurm_colo.sandbox.emulator.cuda import Context
signal.signal(signal.SIGTERM, signal.SIG_IGN)
context = Context()
context.launch(999, 0.1)
print("queued", flush=True)
try:
    context.collect(300)
except Exception as error:
    print(error, flush=True)
time.sleep({stay_s})
"""


def stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def test_slurm_kills_no_mps_client_that_has_work_queued(cluster):
    """One is left behind by its shell, and the other outstays KillWait."""
    neighbour = cluster.submit(TOGETHER, TRAIN)
    jobs = []
    for trap, stay_s in ("", 0), ("trap '' TERM; ", 300):
        (cluster.work / f"{stay_s}.py").write_text(STUBBORN.format(stay_s=stay_s))
        jobs.append(cluster.submit(TOGETHER, f"{trap}{cluster.python} {stay_s}.py & wait"))
    for job in jobs:
        job.wait_log("queued")
        assert job.gpu() == neighbour.gpu()
        cluster.wait(lambda job=job: job.status().get("memory_mib") is not None, "a sample")
    neighbour.wait_log("attached to MPS")
    with cluster.fault("n1", "fault-on-kill"):
        cluster.out("scancel", *(job.id for job in jobs))
        for job in jobs:
            assert job.wait_ended() == "CANCELLED"
            assert "CUDA error 810" in job.log()
    assert neighbour.field("JobState") == "RUNNING"
    assert "FAULT" not in neighbour.log()


def test_a_cancelled_job_runs_freely_though_only_its_shell_was_signalled(cluster):
    """As under proctrack/cgroup. Here Slurm passes over the trainer since its parent has gone."""
    port = free_port()
    cluster.submit(
        f"{SMALL} --colo-slo=p99:45ms --colo-metrics={port}", f"colo emulate serve --port {port}"
    )
    job = cluster.submit(
        f"{SMALL} --colo-slowdown=50",
        f"trap '' TERM; ({TRAIN} --util 100 & until [ -e leave ]; do sleep 0.1; done); "
        "until [ -e saved ]; do sleep 0.1; done",
    )
    job.wait_log("training on")
    trainer, looks = job.process(), []
    with Traffic(port, rate_hz=10):
        cluster.wait(lambda: stopped(trainer), "training to be paused")
        parent = trainer.parent()
        (cluster.work / "leave").touch()
        cluster.wait(lambda: trainer.parent() != parent, "its parent to go")
        cluster.out("scancel", job.id)
        cluster.wait(lambda: f"job {job.id} is ending" in cluster.log("watcher-n1"), "the news")
        cluster.wait(lambda: looks.append(stopped(trainer)) or len(looks) > 10, "some looks")
    (cluster.work / "saved").touch()
    assert not any(looks)
    assert job.wait_ended() == "CANCELLED"


def test_a_script_may_start_and_stop_mps_as_it_does_without_colo(cluster):
    tool, brief = "nvidia-cuda-mps-control", "colo emulate train --steps 1"
    lines = "set -e", f"{tool} -d", brief, f"echo quit | {tool}", brief, f"echo ps | {tool}"
    job = cluster.submit(SMALL, "\n".join(lines))
    assert job.wait_ended() == "COMPLETED"
    assert job.log().count("memory limit 8 GiB") == 2 and "PID ID SERVER" in job.log()


def test_a_job_that_quits_mps_ends_and_harms_nobody(cluster):
    neighbour = cluster.submit(TOGETHER, TRAIN)
    neighbour.wait_log("attached to MPS")
    quitter = cluster.submit(TOGETHER, "PATH=${PATH#*:}; echo quit | nvidia-cuda-mps-control; :")
    (directory,) = cluster.mps_directories()
    cluster.wait(lambda: "Cmd:quit" in (directory / "control.log").read_text(), "the quit")
    cluster.wait(lambda: quitter.status(), "the watcher to see the job")
    later = cluster.submit(TOGETHER, "colo emulate train --steps 1")
    assert later.wait_ended() == "COMPLETED"
    assert "attached to MPS" in later.log()
    assert quitter.wait_ended() == "COMPLETED"
    assert "add --colo-mps=no" in quitter.log()
    assert neighbour.field("JobState") == "RUNNING"


def test_a_server_that_cannot_start_costs_a_job_only_its_limits(cluster):
    with cluster.fault("n1", "no-server"):
        job = cluster.submit(SMALL, TRAIN)
        job.wait_log("the MPS server cannot start(?s:.*)without MPS")
        cluster.wait(lambda: "server cannot start" in json.dumps(cluster.status()), "it to show")


def test_a_number_leads_to_the_jobs_own_gpu_with_mps_and_without(cluster):
    cluster.submit("--colo --colo-mem=78G -w n1", "sleep 300").wait_running()
    brief = "colo emulate train --steps 1"
    job = cluster.submit(
        SMALL,
        "echo $CUDA_VISIBLE_DEVICES $COLO_MEM_FRACTION $CUDA_MPS_CLIENT_PRIORITY; "
        f"{brief}; CUDA_MPS_PIPE_DIRECTORY=lost {brief}; "
        f"CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS {brief}; sleep 300",
    )
    _, number = job.gpu()
    job.wait_log(r"(?s)(steps=.*){3}")
    assert number != "0"
    assert f"{number} 0.087 1\n" in job.log()
    used = re.findall(r"emulated GPU (\d) \S+ (\w+)", job.log())
    assert used == [(number, "attached"), (number, "without"), (number, "attached")]


def test_on_a_mixed_node_a_number_that_leads_astray_is_caught_or_explained(cluster):
    settings = cluster.folder / "etc/colo.toml"
    original = settings.read_text()
    try:
        with cluster.without("watcher-n2"):  # only this watcher takes its node for a mixed one
            settings.write_text(
                re.sub(r"(?m)^(\[slurm\]\n|\Z)", "[slurm]\nmixed = true\n", original, count=1)
            )
        settings.write_text(original)
        cluster.submit("--colo --colo-mem=78G -w n2", "sleep 300").wait_running()
        lost, misnamed = (
            cluster.submit(f"{SMALL} -w n2", f"{variable} {TRAIN}")
            for variable in ("CUDA_MPS_PIPE_DIRECTORY=lost", "CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS")
        )
        lost.wait_log("opened a GPU that is not the job's, and was killed")
        misnamed.wait_log("SLURM_JOB_GPUS do not name them")
    finally:
        with cluster.without("watcher-n2"):
            settings.write_text(original)


def test_a_trainer_on_a_terminal_or_under_job_control_is_not_for_pausing(cluster):
    spawn = f"import pty; pty.spawn({TRAIN.split()})".replace("'", '"')
    job = cluster.submit(SMALL, f"{cluster.python} -c '{spawn}'")
    controlled = cluster.submit(SMALL, f"bash -c 'set -m; {TRAIN}; echo over'")
    plain = cluster.submit(SMALL, f"bash -c 'timeout 300 {TRAIN}; echo over'")
    cluster.wait(lambda: controlled.status().get("holdable") is False, "set -m to be noticed")
    cluster.wait(lambda: job.status().get("holdable") is False, "the terminal to be noticed")
    cluster.wait(lambda: plain.status().get("memory_mib"), "a sample")
    assert plain.status()["holdable"]


def test_memory_outside_any_job_is_reported(cluster):
    command = "SLURMD_NODENAME=n2 CUDA_VISIBLE_DEVICES=3 exec colo emulate train --mem 70G"
    shell = ["sh", "-c", f". {cluster.folder}/env.sh; {command}"]

    def stray():
        gpus = cluster.status()["gpus"]
        return {(g["node"], g["index"]): g["stray_mib"] for g in gpus if g["stray_mib"]}

    with subprocess.Popen(shell) as process:
        try:
            assert cluster.wait(stray, "the stray memory") == {("n2", 3): 70 * 1024}
        finally:
            process.terminate()
    cluster.wait(lambda: not stray(), "it to go")


def test_a_deleted_run_folder_is_made_again(cluster, paused_trainer):
    run = cluster.folder / "run/n1"
    folder = run / "jobs" / paused_trainer.job.id
    files = [folder / name for name in ("record", "task", "task-without-mps", "shm", "hook")]
    files += [*folder.glob("step-*"), run / "python/slurm_colo/client/_link.py"]
    for file in files[1], *files[-2:]:  # as a cleaner does, which leaves the folders
        file.unlink()
        cluster.wait(file.exists, f"{file.name} to be back")
    shutil.rmtree(run, ignore_errors=True)  # the watcher may fill a folder again meanwhile
    cluster.wait(lambda: all(file.exists() for file in files), "all of them to be back")
    (server,) = set(cluster.out("squeue", "-h", "-o", "%i").split()) - {paused_trainer.job.id}
    cluster.job(server).cancel()
    cluster.wait(lambda: not cluster.job(server).status(), "the server to be forgotten")
    assert not stopped(paused_trainer)
    cluster.submit(SMALL, TRAIN).wait_log("attached to MPS")


def test_suspended_time_is_not_learned_as_idleness(cluster):
    script = cluster.script("exec colo emulate train --util 90 --seconds 300")
    job = cluster.submit(f"--gres=gpu:1 -w n3 {script}")
    record = cluster.folder / f"run/n3/jobs/{job.id}/record"
    job.wait_log("training on")
    cluster.wait(record.exists, "its record")
    cluster.wait(lambda: json.loads(record.read_text())["recording"]["util_pct"], "a sample")
    cluster.out("scontrol", "suspend", job.id)
    cluster.wait(lambda: job.field("JobState") == "SUSPENDED", "the suspension")
    clock = cluster.submit("--gres=gpu:1 -w n3", "sleep 8")
    clock.wait_ended()
    cluster.out("scontrol", "resume", job.id)
    cluster.wait(lambda: json.loads(record.read_text())["suspended_s"] > 4, "it to be counted")
    job.cancel()
    cluster.wait(lambda: script.name in cluster.out("colo", "history", "list"), "the run")
    (run,) = json.loads(cluster.out("colo", "history", "show", script.name, "--json"))["runs"]
    assert run["util_pct"].count(0) <= 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a job its own /dev/shm")
def test_a_job_with_a_private_shm_runs_without_mps(cluster, tmp_path):
    source, plugin = tmp_path / "private.c", tmp_path / "private.so"
    source.write_text(
        "#define _GNU_SOURCE\n#include <sched.h>\n#include <sys/mount.h>\n"
        "__attribute__((constructor)) static void hide(void) {\n"
        '  if (!unshare(CLONE_NEWNS) && !mount(0, "/", 0, MS_REC | MS_PRIVATE, 0))\n'
        '    mount("tmpfs", "/dev/shm", "tmpfs", 0, 0);\n}\n'
    )
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    build_library(plugin, [source])
    daemons = cluster.folder / "etc/daemons.json"
    original = daemons.read_text()
    try:
        with cluster.without("slurmd-n2"):  # its jobs inherit what it sees
            daemons.write_text(original.replace('"LD_PRELOAD":"', f'"LD_PRELOAD":"{plugin} '))
        job = cluster.submit(f"{SMALL} -w n2", TRAIN)
        job.wait_log("private /dev/shm(?s:.*)without MPS")
        cluster.wait(lambda: job.status().get("mps") is False, "the watcher to know")
        cluster.drain()
    finally:
        with cluster.without("slurmd-n2"):
            daemons.write_text(original)
