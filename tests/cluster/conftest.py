"""Tests in this folder run on real Slurm, in a sandbox. They ask Slurm and /proc what happened."""

import json
import os
import re
import shlex
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest
from cluster.people import ALICE, BOB, User

from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import temporary_sandbox, wait_for
from slurm_colo.sandbox.traffic import Traffic, free_port

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}

os.environ["COLO_NOTICES"] = "1"  # as at a terminal


@dataclass
class Job:
    cluster: "Cluster"
    id: str
    stderr: str = ""

    def show(self):
        return self.cluster.out("scontrol", "-d", "show", "job", self.id)

    def field(self, name):
        match = re.search(rf"(?<!\S){re.escape(name)}=(\S*)", self.show())
        return match and match[1]

    def wait_state(self, *states):
        self.cluster.wait(lambda: self.field("JobState") in states, f"job {self.id} in {states}")
        return self

    def wait_running(self):
        return self.wait_state("RUNNING")

    def wait_ended(self):
        return self.wait_state(*ENDED).field("JobState")

    def gpu(self):
        """The node and GPU number that Slurm allocated."""
        self.wait_running()
        match = re.search(r"Nodes=(\S+) CPU_IDs.*GRES=.*(?:gpu|shard):.*", self.show())
        number = re.search(r"shard:g(\d+):|IDX:([\d,-]+)", match[0])
        return match[1], number[1] or number[2]

    @property
    def shares(self):
        return "colo/1?" in self.show()

    def log(self):
        path = self.cluster.work / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_log(self, pattern):
        return self.cluster.wait(
            lambda: re.search(pattern, self.log()), f"{pattern!r} in the log of job {self.id}"
        )

    def status(self):
        """Its entry in colo-status, among the running or the waiting."""
        status = self.cluster.status()
        entries = [job for gpu in status["gpus"] for job in gpu["jobs"]] + status["waiting"]
        return next((entry for entry in entries if entry["job_id"] == self.id), {})

    def wait_reason(self, pattern):
        self.cluster.wait(
            lambda: re.search(pattern, self.status().get("reason", "")),
            f"job {self.id} to wait for {pattern!r}",
        )

    def process(self, word="emulate"):
        """Its youngest process with this word among its arguments."""

        def find():
            found = [p for p in self.cluster.processes(self.id) if word in p.info["cmdline"]]
            return max(found, key=lambda process: process.create_time(), default=None)

        return self.cluster.wait(find, f"a process of job {self.id}")

    def cancel(self):
        self.cluster.out("scancel", self.id)
        self.wait_ended()


class Cluster:
    """A sandbox, and a working folder from which to submit."""

    def __init__(self, sandbox, work):
        self.sandbox, self.work = sandbox, work
        self.folder, self.python = sandbox.folder, sys.executable

    def run(self, *argv):
        return self.sandbox.run(*map(str, argv), cwd=self.work)

    def out(self, *argv):
        done = self.run(*argv)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wait(self, look, what, timeout_s=90):
        return wait_for(look, what, timeout_s)

    def submit(self, options, wrap=None):
        """A --colo job that names no place waits for the pool, even beside idle ordinary nodes."""
        words = shlex.split(options)
        placed = re.search(r"(^| )(-[wxp]|--(nodelist|exclude|partition|reserv|colo=no))", options)
        if "--colo" in options and not placed and self.ordinary_nodes:
            words.insert(0, f"--exclude={self.ordinary_nodes}")
        done = self.run("sbatch", *words, *(["--wrap", wrap] if wrap else []))
        assert done.returncode == 0, done.stderr
        return Job(self, re.search(r"\d+", done.stdout)[0], done.stderr)

    @property
    def ordinary_nodes(self):
        conf = (self.folder / "etc/slurm.conf").read_text()
        others = re.findall(r"(?m)^NodeName=(\S+) (?!.*shard)", conf)
        return ",".join(others) if "shard" in conf else ""

    def job(self, job_id):
        return Job(self, str(job_id))

    def script(self, text):
        """A batch script that no other test has history for."""
        path = self.work / f"job-{uuid.uuid4().hex[:8]}.sh"
        path.write_text(f"#!/bin/sh\n{text}\n")
        return path

    def status(self):
        return json.loads(self.out("colo-status", "--json"))

    def log(self, name):
        return (self.folder / f"log/{name}.log").read_text()

    def daemon(self, name):
        return supervisor.running(self.folder, name)

    def processes(self, job_id=None):
        """The sandbox's processes, or one job's."""
        found = []
        for process in self.daemon("supervisor").children(recursive=True):
            try:
                process.info = {"cmdline": process.cmdline()}
                if job_id is None or process.environ().get("SLURM_JOB_ID") == job_id:
                    found.append(process)
            except psutil.Error:
                continue
        return found

    @contextmanager
    def without(self, *names):
        """Kill daemons, and start them again afterwards."""
        for name in names:
            self.daemon(name).kill()
            self.wait(lambda name=name: not self.daemon(name), f"{name} to die")
        try:
            yield
        finally:
            self.sandbox.up()

    @contextmanager
    def fault(self, node, word):
        """Make the node's emulated MPS or NVML misbehave."""
        path = self.folder / f"run/{node}.faults"
        path.write_text(word)
        try:
            yield
        finally:
            path.unlink()

    def mps_directories(self):
        return list(self.folder.glob("run/*/mps/*"))

    def drain(self):
        """Cancel every job, and check what must hold after any test."""
        started_s = time.monotonic()

        def empty():
            jobs = self.out("squeue", "-h", "-o", "%F").split()
            if jobs:
                self.run("scancel", *set(jobs))
            if jobs and time.monotonic() > started_s + 3:
                self.run("scancel", "--full", "--signal=KILL", *set(jobs))
            return not jobs

        self.wait(empty, "the queue to empty")
        self.wait(lambda: not any(map(self._restores, psutil.process_iter())), "restore to end")
        self.wait(lambda: not list(self.folder.glob("run/*/[je]*/*")), "the watchers to file jobs")
        assert not self.mps_directories()
        assert not self.out("sinfo", "-h", "--list-reasons"), "a node is drained or down"
        assert not [p for p in self.processes() if _stopped(p)]

    def _restores(self, process):
        """Whether `colo restore` has left it, to hand over the jobs that had to wait."""
        try:
            follows = "--follow" in process.cmdline()
            return follows and process.environ().get("COLO_CONFIG", "").startswith(str(self.folder))
        except psutil.Error:
            return False


def _stopped(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


@pytest.fixture(scope="session")
def sandbox():
    with temporary_sandbox(slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox:
        yield sandbox


@pytest.fixture
def cluster(sandbox, tmp_path):
    """The default sandbox, empty: pool nodes n1 and n2, and the ordinary n3, with 4 GPUs each."""
    cluster = Cluster(sandbox, tmp_path)
    yield cluster
    cluster.drain()


@pytest.fixture
def users(cluster, request):
    if os.geteuid():
        pytest.skip("only root can act as two users")
    cluster.work = cluster.folder / re.sub(r"\W", "_", request.node.name)
    cluster.work.mkdir()
    cluster.work.chmod(0o1777)
    alice, bob = User(cluster, ALICE), User(cluster, BOB)
    if alice.run("colo", "--version").returncode:
        pytest.skip("other users cannot run this Python or read this checkout")
    return alice, bob


@pytest.fixture
def paused_trainer(cluster):
    """The process of a trainer on n1 that is held back for an SLO, scraped, that it endangers."""
    port = free_port()
    server = cluster.submit(
        f"--colo --colo-mem=4G --colo-slo=p99:45ms --colo-metrics={port} -w n1",
        f"colo emulate serve --port {port} --service-ms 40",
    )
    trainer = cluster.submit(
        "--colo --colo-mem=8G --colo-util=100 --colo-slowdown=50 -w n1",
        "trap 'echo handled' TERM; colo emulate train --util 100 --mem 4G --seconds 300",
    )
    assert server.gpu() == trainer.gpu()
    trainer.wait_log("training on")
    with Traffic(port, rate_hz=10):
        process = trainer.process()
        process.job = trainer
        cluster.wait(lambda: _stopped(process), "training to be paused")
        yield process


@pytest.fixture
def reconfigure(cluster):
    """Call it to add lines to slurm.conf and colo.toml, or edit the first, until the test ends."""
    files = [cluster.folder / "etc/slurm.conf", cluster.folder / "etc/colo.toml"]
    originals = [file.read_text() for file in files]

    def apply(slurm="", colo="", edit=str):
        texts = edit(originals[0]), originals[1]
        for file, text, addition in zip(files, texts, (slurm, colo), strict=True):
            file.write_text(f"{text}\n{addition}\n")
        names = "slurmctld", "dispatcher", "slurmd-n1", "slurmd-n2", "slurmd-n3"
        supervisor.end([cluster.daemon(name) for name in names], grace_s=30)
        cluster.sandbox.up()

    yield apply
    cluster.drain()
    apply()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows the queue and the ends of the daemons' logs, which go with the sandbox."""
    report = yield
    cluster = (getattr(item, "funcargs", None) or {}).get("cluster")
    if report.failed and cluster and cluster.sandbox.is_up:
        report.sections.append(("squeue", cluster.run("squeue").stdout))
        for log in sorted(cluster.folder.glob("log/[dsw][ila]*.log")):
            lines = log.read_text(errors="replace").splitlines()[-12:]
            report.sections.append((log.name, "\n".join(lines)))
    return report
