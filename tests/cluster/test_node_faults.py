"""MPS, NVML, disks and clocks fail. Each fault is logged once, is shown, and drains no node."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

SMALL = "--colo --colo-mem=8G --colo-util=30 -w n1"
TOGETHER = f"{SMALL} --colo-mps=shared"
TRAIN = "colo emulate train --util 30 --mem 4G --seconds 300"
TWICE = f"{TRAIN}; until [ -e again ]; do sleep 0.1; done; echo again; {TRAIN}"


@contextmanager
def reported(cluster, daemon, text):
    """The block's fault must come to be in colo-status, and once in the daemon's log."""
    log = cluster.folder / f"log/{daemon}.log"
    before = log.read_text().count(text)
    yield lambda: cluster.wait(lambda: text in json.dumps(cluster.status()), f"{text!r} to show")
    cluster.wait(lambda: log.read_text().count(text) > before, f"{text!r} in {log.name}")
    assert log.read_text().count(text) == before + 1


def wait_mended(cluster, text):
    def mended():
        return re.search(r"MPS \S+ is fine again", cluster.log("watcher-n1").rpartition(text)[2])

    cluster.wait(mended, f"the log to say that {text!r} is over")


def mps_daemon(cluster):
    (directory,) = cluster.mps_directories()
    pid = int((directory / "nvidia-cuda-mps-control.pid").read_text())
    return next(process for process in cluster.processes() if process.pid == pid)


def test_a_missing_mps_tool(cluster):
    tool = next(cluster.folder.glob("lib/n1/nvidia-cuda-mps-control"))
    hidden = tool.rename(tool.with_name("hidden"))
    try:
        with reported(cluster, "watcher-n1", "cannot run nvidia-cuda-mps-control") as shown:
            cluster.submit(SMALL, TRAIN).wait_log("MPS could not start (?s:.*)without MPS")
            shown()
    finally:
        hidden.rename(tool)


def test_a_fault_reaches_only_the_jobs_that_chose_one_server_and_it_is_replaced(cluster):
    neighbour = cluster.submit(TOGETHER, TWICE)
    apart = cluster.submit(f"{SMALL} --colo-util=10", TRAIN)
    # Its queue must outlast any pause.
    victim = cluster.submit(f"{TOGETHER} --colo-util=10", f"{TRAIN} --util 100 --queue-ms 10000")
    victim.wait_log(neighbour.wait_log(r"MPS server \d+")[0])
    apart.wait_log("attached to MPS")
    assert apart.gpu() == victim.gpu()
    cluster.wait(lambda: victim.status().get("memory_mib"), "work to be queued")
    with reported(cluster, "watcher-n1", "in FAULT"), cluster.fault("n1", "fault-on-kill"):
        victim.process().kill()
        neighbour.wait_log("colo: the MPS server is in FAULT")
    cluster.wait(lambda: "FAULT" not in json.dumps(cluster.status()), "recovery")
    wait_mended(cluster, "in FAULT")
    (cluster.work / "again").touch()
    neighbour.wait_log("again\n.*attached to MPS")
    assert apart.field("JobState") == "RUNNING" and "FAULT" not in apart.log()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["crashed", "hung"])
def test_a_failed_daemon_is_replaced_once_nothing_runs_on_it(cluster, number):
    job = cluster.submit(TOGETHER, f"echo begun; until [ -e again ]; do sleep 0.1; done; {TRAIN}")
    leaving = cluster.submit(TOGETHER, "echo begun; sleep 300")
    job.wait_log("begun")
    leaving.wait_log("begun")
    old = mps_daemon(cluster)
    with reported(cluster, "watcher-n1", "crashed or hangs"):
        old.send_signal(number)
        leaving.cancel()
        job.wait_log("colo: the MPS daemon has crashed or hangs")
    wait_mended(cluster, "crashed or hangs")
    (cluster.work / "again").touch()
    job.wait_log("attached to MPS")
    assert mps_daemon(cluster) != old


@pytest.mark.parametrize(
    ("fault", "text"), [("lost-0", "NVML cannot read"), ("mig-0", "MIG is on")]
)
def test_a_gpu_that_cannot_be_read_gets_no_jobs(cluster, fault, text):
    with cluster.fault("n1", fault), reported(cluster, "watcher-n1", text) as shown:
        shown()
        assert cluster.submit(SMALL, "sleep 300").gpu() != ("n1", "0")
    cluster.wait(lambda: text not in json.dumps(cluster.status()), "the GPU to return")


def test_a_run_survives_a_spool_that_cannot_be_written(cluster):
    spool = next(cluster.folder.glob("state/spool/n3"))
    script = cluster.script("sleep 2")
    moved = spool.rename(spool.with_name("moved"))
    try:
        with reported(cluster, "watcher-n3", "runs wait in memory") as shown:
            cluster.submit(f"--gres=gpu:1 {script}")
            shown()
        cluster.wait(lambda: script.name in cluster.out("colo", "history", "list"), "the run")
    finally:
        moved.rename(spool)
    cluster.wait(lambda: "runs wait in memory" not in json.dumps(cluster.status()), "it to go")


@pytest.fixture
def small_disk(cluster):
    """The run_dir of n1, on a file system of its own."""
    folder = cluster.folder / "run/n1"
    with cluster.without("watcher-n1"):
        mount = "mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs", folder
        if subprocess.run(mount).returncode:
            pytest.skip("only root can mount a disk to fill")
    try:
        yield folder
        cluster.drain()
    finally:
        with cluster.without("watcher-n1"):
            subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_node_whose_run_dir_is_full_gets_no_jobs_until_it_has_room(cluster, small_disk):
    running, filler = cluster.submit(SMALL, TRAIN), small_disk / "filler"
    running.wait_log("attached to MPS")

    def full():
        # Again and again, since the watcher's own probe may hold some room for a moment.
        with pytest.raises(OSError, match="No space"), filler.open("ab") as file:
            file.write(bytes(2**21))
        return "No space left on device" in json.dumps(cluster.status())

    with reported(cluster, "watcher-n1", "no --colo job comes until it has room"):
        cluster.wait(full, "the full disk to show")
        waiting = cluster.submit(SMALL, TRAIN)
        assert "waits" in waiting.stderr
    filler.unlink()
    waiting.wait_log("attached to MPS")
    assert running.field("JobState") == "RUNNING"


def test_a_damaged_history_is_kept_and_jobs_still_run(cluster):
    history = cluster.folder / "state/history.db"
    script = cluster.script("sleep 2")
    with reported(cluster, "dispatcher", "is damaged") as shown:
        cluster.daemon("dispatcher").terminate()
        cluster.wait(lambda: not cluster.daemon("dispatcher"), "the dispatcher to end")
        backup = history.rename(history.with_name("backup"))
        history.write_bytes(b"not a database" * 100)
        cluster.sandbox.up()
        try:
            shown()
            assert cluster.submit(f"{SMALL} {script}").wait_ended() == "COMPLETED"
            assert history.read_bytes() == b"not a database" * 100
        finally:
            backup.replace(history)
    listed = cluster.wait(
        lambda: re.search(rf"(?m)^(\d+) .*{script.name}", cluster.out("colo", "history", "list")),
        "the run that waited on its node",
    )
    assert listed[1] == "1"


def test_a_clock_jump_distorts_no_run(cluster):
    jump = cluster.work / "jump"
    (cluster.work / "sitecustomize.py").write_text(
        "import os, time\nwall = time.time\n"
        f"time.time = lambda: wall() + 86400 * os.path.exists({str(jump)!r})\n"
    )
    daemons = cluster.folder / "etc/daemons.json"
    original = daemons.read_text()
    script = cluster.script("until [ -e enough ]; do sleep 0.1; done")
    try:
        with cluster.without("watcher-n3"):
            daemons.write_text(
                original.replace('"env":{', f'"env":{{"PYTHONPATH":"{cluster.work}",')
            )
        job = cluster.submit(f"--gres=gpu:1 {script}")
        cluster.wait(job.status, "the watcher to see the job")
        with reported(cluster, "watcher-n3", "the clock jumped by +86400 s") as shown:
            jump.touch()
            shown()
        (cluster.work / "enough").touch()
        cluster.wait(lambda: script.name in cluster.out("colo", "history", "list"), "the run")
    finally:
        with cluster.without("watcher-n3"):
            daemons.write_text(original)
    (run,) = json.loads(cluster.out("colo", "history", "show", script.name, "--json"))["runs"]
    assert run["duration_s"] < 3600
