"""Real processes, and where root may make them, real cgroups of our own."""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from slurm_colo.config import Settings
from slurm_colo.sandbox.lifecycle import wait_for
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.processes import Processes, job_cgroups

STEP = """
import subprocess, sys
task = subprocess.Popen(["sh", "-c", sys.argv[1]])
print(task.pid, flush=True)
task.wait()
"""


@pytest.fixture
def step(tmp_path):
    """Stands in for slurmstepd: announces itself as the plugin does, and runs a task."""
    started = []

    def start(script):
        process = subprocess.Popen(
            [sys.executable, "-c", STEP, script], stdout=subprocess.PIPE, cwd=tmp_path
        )
        task = psutil.Process(int(process.stdout.readline()))
        (tmp_path / f"step-{process.pid}").write_text(Path(f"/proc/{process.pid}/stat").read_text())
        started.append((process, task))
        return process.pid, task.pid

    yield start
    for process, task in started:
        with suppress(psutil.NoSuchProcess):
            task.kill()
        process.communicate()


def test_descendants_are_the_jobs_and_nothing_else_is(tmp_path, step):
    stepd, task = step("exec sleep 60")
    processes = Processes()
    assert processes.scan({5: tmp_path}) == {5: {task}}
    assert [processes.job_of(pid) for pid in (stepd, os.getpid(), 0, 2**32 - 1)] == [None] * 4
    assert processes.scan({}) == {}


def test_a_job_that_is_heard_of_late_gets_its_processes(tmp_path, step):
    _, task = step("exec sleep 60")
    processes = Processes()
    assert processes.scan({}) == {}
    assert processes.scan({5: tmp_path}) == {5: {task}}


def test_a_pid_that_was_reused_is_not_a_step(tmp_path, step):
    stepd, _ = step("exec sleep 60")
    (tmp_path / f"step-{stepd}").write_text(Path("/proc/1/stat").read_text())
    assert Processes().scan({5: tmp_path}) == {}


@pytest.mark.parametrize(
    "mount", ["/sys/fs/cgroup/freezer", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
)
def test_a_daemonized_child_is_found_by_its_cgroup(tmp_path, step, mount):
    top = Path(mount, f"colo-test-{uuid.uuid4().hex}")
    if not os.access(f"{mount}/cgroup.procs", os.W_OK):
        pytest.skip(f"cannot make a cgroup under {mount}")
    group = top / "job_5/step_batch"
    group.mkdir(parents=True)
    procs, orphan_file = group / "cgroup.procs", tmp_path / "orphan"
    _, task = step(
        f"echo $$ > {procs}; (sleep 60 >/dev/null & echo $! > new); mv new orphan; exec sleep 60"
    )
    try:
        wait_for(orphan_file.exists, "the orphan")
        assert Processes().scan({5: tmp_path})[5] >= {task, int(orphan_file.read_text())}
    finally:
        for pid in procs.read_text().split():
            os.kill(int(pid), 9)
        wait_for(lambda: not procs.read_text(), "the cgroup to empty")
        for folder in (group, group.parent, top):
            folder.rmdir()


@pytest.mark.parametrize(
    "job",
    [
        "6:freezer:/slurm/uid_7/job_12",
        "6:freezer:/slurm_n1/uid_7/job_12",
        "0::/system.slice/n1_slurmstepd.scope/job_12",
        "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500",
    ],
)
def test_cgroup_layouts(job):
    assert job_cgroups(f"1:cpu:/\n{job}/step_0/user/task_0\n2:pids:/user.slice\n") == {job}


@pytest.mark.parametrize("named", [True, False])
def test_mps_ends_a_client_that_is_younger_than_the_last_sample(tmp_path, step, named):
    roster, ended = Jobs(Settings(), "n1", list, print, print, print), set()
    roster.daemons.of = lambda _: SimpleNamespace(end_clients=ended.update)
    roster.jobs[5] = SimpleNamespace(folder=tmp_path, pids=set(), record=SimpleNamespace(mps=True))
    _, task = step("exec sleep 60")
    assert asyncio.run(roster.end_clients(5, frozenset({task, os.getpid()}) if named else None))
    assert ended == {task}
