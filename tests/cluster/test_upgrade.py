"""docs/guides/upgrade.md, on a cluster with jobs that run, are paused and wait."""

import json
import os
import sys

import msgspec
import psutil
import pytest
from cluster.previous_release import PreviousSite

from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import temporary_sandbox

UNTIL_TOLD = "until [ -e go ]; do sleep 0.2; done"
TRAIN = "colo emulate train --util 5 --mem 1G --seconds 2"


@pytest.fixture
def sandbox():
    slurm = os.environ.get("COLO_TEST_SLURM")
    with temporary_sandbox(1, 2, slurm=slurm, site=PreviousSite) as sandbox:
        yield sandbox


def restart(cluster, name):
    """With today's code, if it is ours."""
    daemons = supervisor.read_daemons(cluster.folder)
    for daemon in daemons:
        if daemon.name == name and "/previous/" in daemon.argv[0]:
            daemon.argv[0] = sys.executable
    supervisor.daemons_file(cluster.folder).write_bytes(msgspec.json.encode(daemons))
    supervisor.end([cluster.daemon(name)], grace_s=30)
    cluster.sandbox.up()


def runs(cluster, *colo):
    lines = cluster.out(*colo, "history", "export", "--all-users").splitlines()
    return [run for run in map(json.loads, lines) if "job_id" in run]


@pytest.mark.timeout(400)
def test_one_part_at_a_time_loses_no_job_and_no_history(cluster, paused_trainer):
    folder, previous = cluster.folder, (cluster.folder / "previous/bin/python", "-m", "slurm_colo")
    assert "/previous/" in cluster.daemon("dispatcher").cmdline()[0]
    running = cluster.submit("--colo --colo-mem=75G --colo-util=10", f"{TRAIN}; {UNTIL_TOLD}")
    running.wait_log("attached to MPS")
    waiting = cluster.submit("--colo --colo-mem=75G --colo-util=10 --nice=1000 --no-requeue", TRAIN)
    assert waiting.field("Partition") == "colo"
    newcomers = []

    def all_is_well():
        job = cluster.submit("--colo --colo-mem=2G --colo-util=5", TRAIN)
        newcomers.append(job)
        assert f"job {job.id} " in job.stderr, "the wrapper tells of the placement"
        assert job.wait_ended() == "COMPLETED", job.log()
        assert "attached to MPS" in job.log()
        cluster.wait(lambda: paused_trainer.status() == psutil.STATUS_STOPPED, "a pause")
        assert running.field("JobState") == "RUNNING"
        waiting.wait_reason(".")

    all_is_well()
    (before,) = cluster.wait(
        lambda: [run for run in runs(cluster, *previous) if run["job_id"] == newcomers[0].id],
        "the first run in the history",
    )

    # The controller. The nodes and the login host keep their old files.
    others = [folder / "lib/colo.so", *folder.glob("etc/colo-*log"), *folder.glob("etc/colo_cli*")]
    others += [folder / "etc/colo_filter.lua"]
    old, settings = {path: path.read_bytes() for path in others}, folder / "etc/colo.toml"
    old_settings = settings.read_text()
    cluster.out("colo", "setup", "--apply")
    assert settings.read_text() == old_settings
    for path, content in old.items():
        path.write_bytes(content)
    restart(cluster, "dispatcher")
    cluster.wait(lambda: "upgrade slurm-colo on n1" in str(cluster.status()["problems"]), "advice")
    restart(cluster, "slurmctld")
    early = cluster.submit("--colo --colo-mem=2G --colo-util=5", TRAIN)
    early.wait_reason(".")
    cluster.wait(lambda: paused_trainer.status() == psutil.STATUS_STOPPED, "a pause")
    assert paused_trainer.job.id in cluster.out(previous[0], "-m", "slurm_colo.cli.status")

    # The node's plugin and scripts, and then its watcher.
    cluster.out("colo", "setup", "--apply")
    assert early.field("JobState") == "PENDING"
    daemons = set(cluster.mps_directories())
    restart(cluster, "watcher-n1")
    assert set(cluster.mps_directories()) >= daemons
    assert early.wait_ended() == "COMPLETED"
    (folder / "bin/sbatch").unlink()
    (folder / "bin/sbatch").symlink_to("colo-sbatch")
    all_is_well()

    named = cluster.submit("--colo --colo-mem=2G --colo-util=5 -p colo", "true")
    assert (named.wait_ended(), newcomers[-1].field("Partition")) == ("COMPLETED", "gpu")
    assert "RootOnly=NO" in cluster.out("scontrol", "show", "partition", "colo")

    (cluster.work / "go").touch()
    assert running.wait_ended() == waiting.wait_ended() == "COMPLETED"
    assert "attached to MPS" in waiting.log()
    paused_trainer.job.cancel()
    wanted = sorted(job.id for job in (*newcomers, running, waiting, paused_trainer.job))

    def stored():
        return [run for run in runs(cluster, "colo") if run["job_id"] in wanted]

    cluster.wait(lambda: sorted(run["job_id"] for run in stored()) == wanted, "every run, once")
    (after,) = (run for run in stored() if run["job_id"] == before["job_id"])
    assert before.pop("sharing").items() <= after["sharing"].items()
    assert before.items() <= after.items()
    assert "Traceback" not in cluster.log("dispatcher") + cluster.log("watcher-n1")
