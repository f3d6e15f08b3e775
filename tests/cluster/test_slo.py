"""SLO control as users meet it: the proxy, `colo exec`, and Slurm's own signals."""

import re
import socket
import sys

import psutil
import pytest

SERVER = "--colo=infer --colo-mem=4G --colo-util=10 -w n1"
TRAINER = "--colo --colo-mem=8G --colo-util=30 --colo-slowdown=50 -w n1"
TRAIN = "colo emulate train --util 30 --seconds 300"
REQUEST = b"POST /infer HTTP/1.1\r\n\r\n"
FLOOD = """
import os, random, socket
link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
link.connect(os.environ["COLO_SOCKET"])
words = b"start end fail token itl step supervise 0 1 50 nan -1".split()
rng = random.Random(0)
for sent in range(10**9):
    link.send(b" ".join(rng.choices(words, k=3)) + rng.randbytes(rng.choice([0, 0, 3, 999])))
    if sent == 2000: print("flooding", flush=True)
"""


def stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def cancel_once_summed_up(job, text):
    """The summary is rewritten each second, so it can miss what happens in a job's last one."""
    summary = job.cluster.folder / f"run/n1/jobs/{job.id}/summary"
    job.cluster.wait(lambda: summary.exists() and text in summary.read_text(), f"{text!r} in it")
    job.cancel()


class Pair:
    """A trainer beside a server whose requests the test holds open, behind `colo proxy`."""

    def __init__(self, cluster, backend, train):
        self.cluster, self.backend = cluster, backend
        to_port = backend.getsockname()[1]
        self.server = cluster.submit(
            f"{SERVER} --colo-slo=p99:1ms", f"exec colo proxy --listen 0 --to {to_port}"
        )
        self.trainer = cluster.submit(f"{TRAINER} -t 10", train)
        assert self.server.gpu() == self.trainer.gpu()
        port = int(self.server.wait_log(r"relaying 127.0.0.1:(\d+)")[1])
        self.trainer.wait_log("training on")
        self.process = self.trainer.process()
        self.client = socket.create_connection(("127.0.0.1", port))
        self.client.sendall(REQUEST)
        while (far := backend.accept()[0]).recv(999) != REQUEST:
            far.close()  # the watcher asks whether the server is ready
        self.far = far
        self.answer()

    def ask(self):
        self.client.sendall(REQUEST)
        assert self.far.recv(999)

    def answer(self):
        self.far.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert self.client.recv(999)

    def pause(self):
        self.ask()
        self.cluster.wait(lambda: stopped(self.process), "training to be paused")

    def wait_resumed(self):
        self.cluster.wait(lambda: not stopped(self.process), "training to run")


@pytest.fixture
def pair(cluster):
    with socket.create_server(("127.0.0.1", 0)) as backend:
        pair = Pair(cluster, backend, f"trap : TERM; {TRAIN}")
        with pair.client, pair.far:
            yield pair


def test_requests_pause_training_and_both_logs_say_so(cluster, pair):
    pair.pause()
    cluster.wait(lambda: pair.trainer.field("TimeLimit") == "00:11:00", "a minute's credit")
    pair.answer()
    pair.wait_resumed()
    assert pair.trainer.status()["paused_pct"] > 0
    cluster.wait(lambda: pair.server.status()["slo"]["state"] == "missed", "the SLO's state")
    cancel_once_summed_up(pair.server, "of 2 requests")
    pair.server.wait_log(r"colo: SLO p99:1ms missed: p99 was [\d.]+ ms; [\d.]+% of 2 requests")
    cancel_once_summed_up(pair.trainer, "raised by 1 min")
    pair.trainer.wait_log(r"colo: paused for [\d.]+ s .*; time limit raised by 1 min")


def test_a_paused_job_runs_its_term_handler_on_scancel(pair):
    pair.pause()
    pair.trainer.cancel()
    assert re.search(r"steps=\d+", pair.trainer.log())


def test_slurms_suspend_is_not_undone(cluster, pair):
    pair.pause()
    cluster.out("scontrol", "suspend", pair.trainer.id)
    cluster.wait(lambda: stopped(pair.process.parent()), "Slurm's SIGSTOP to reach the shell")
    pair.answer()
    pair.server.cancel()
    assert stopped(pair.process)
    cluster.out("scontrol", "resume", pair.trainer.id)
    pair.wait_resumed()


def test_a_hung_watcher_leaves_nothing_stopped(cluster, pair):
    pair.pause()
    watcher = cluster.daemon("watcher-n1")
    watcher.suspend()
    try:
        pair.wait_resumed()
    finally:
        if watcher.is_running():
            watcher.kill()
        cluster.wait(lambda: not cluster.daemon("watcher-n1"), "the watcher to end")
        cluster.sandbox.up()


def test_a_flood_of_nonsense_loses_no_other_jobs_requests(cluster, pair):
    (cluster.work / "flood.py").write_text(FLOOD)
    flooder = cluster.submit(f"{SERVER} --colo-slo=p99:60s", f"exec {sys.executable} flood.py")
    flooder.wait_log("flooding")
    for _ in range(3):
        pair.pause()
        pair.answer()
        pair.wait_resumed()
    cancel_once_summed_up(pair.server, "of 4 requests")
    pair.server.wait_log("of 4 requests")
    assert flooder.field("JobState") == "RUNNING"
    assert "Traceback" not in (cluster.folder / "log/watcher-n1.log").read_text()


def test_a_metrics_port_of_somebody_else_is_not_scraped(cluster):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        options = f"{SERVER} --colo-slo=p99:1s --colo-metrics={port}"
        job = cluster.submit(options, "echo begun; sleep 300")
        job.wait_log("begun")  # the watcher knows of it sooner, from the prolog
        cluster.wait(lambda: "does not listen" in str(job.status().get("slo")), "the note")
        cancel_once_summed_up(job, "does not listen")
        job.wait_log(f"colo: SLO p99:1000ms was not measured: .* 127.0.0.1:{port}")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


# `colo emulate train` without its SIGTERM handler, like most training scripts.
# Its queue must outlast the pause in which the watcher measures the neighbour.
CARELESS = """
import signal
signal.signal = lambda *_: None
from slurm_colo.cli.main import main
main(["emulate", "train", "--util", "100", "--seconds", "300", "--queue-ms", "10000"])
"""


@pytest.mark.parametrize("launch", ["srun colo exec --", "exec colo exec --", "exec"])
def test_colo_exec_spares_the_neighbours_on_scancel(cluster, launch):
    (cluster.work / "careless.py").write_text(CARELESS)
    together = f"{TRAINER} --colo-mps=shared"
    neighbour = cluster.submit(together, f"exec {TRAIN}")
    job = cluster.submit(together, f"{launch} {sys.executable} careless.py")
    assert job.gpu() == neighbour.gpu()
    neighbour.wait_log("training on")
    cluster.wait(lambda: job.status().get("memory_mib"), "the job to use its GPU")
    with cluster.fault("n1", "fault-on-kill"):
        job.cancel()
        neighbour.cancel()
    assert ("error 807" in neighbour.log()) == ("colo exec" not in launch)
    assert "under a shell" not in job.log()


@pytest.mark.parametrize(("before", "warned"), [("true", True), ("trap : TERM", False)])
def test_colo_exec_warns_if_scancel_would_end_the_job_before_it(cluster, before, warned):
    job = cluster.submit(TRAINER, f"{before}; colo exec -- echo begun; true")
    job.wait_log("begun")
    assert ("write `exec colo exec` or `srun colo exec`" in job.log()) == warned
