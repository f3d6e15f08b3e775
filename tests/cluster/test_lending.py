"""Memory that a running job does not use is lent, and whoever came on a guess gives way.

Each test has a node with one GPU to itself, so its jobs must meet there.
"""

import json
import os
import re
from types import SimpleNamespace

import pytest
from cluster.conftest import Cluster

from slurm_colo.sandbox.lifecycle import temporary_sandbox

TRAIN = "colo emulate train --util {} --mem {}G --seconds {}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with temporary_sandbox(3, 1, slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox:
        cluster = Cluster(sandbox, tmp_path_factory.mktemp("lending"))
        wakes = f"until [ -e wake ]; do sleep 0.2; done; exec {TRAIN.format(10, 39, 300)}"
        yield SimpleNamespace(
            cluster=cluster,
            sleeper=cluster.submit("--colo --requeue -w n1", wakes),
            small=cluster.submit("--colo --requeue -w n2", f"exec {TRAIN.format(10, 10, 300)}"),
            steady=cluster.submit(
                "--colo --colo-mem=5G --colo-util=60 --colo-slowdown=1.1 -w n3",
                f"exec {TRAIN.format(60, 4, 300)}",
            ),
        )
        cluster.drain()


@pytest.fixture
def cluster(site):
    return site.cluster


def report(job):
    return json.loads(job.cluster.out("colo", "report", job.id, "--json"))


def test_a_job_that_uses_more_than_it_declared_is_held_and_then_evicted(cluster, site):
    site.steady.wait_log("training on")
    greedy = cluster.submit(
        "--colo --requeue --colo-mem=5G --colo-util=5 -w n3", TRAIN.format(100, 4, 300)
    )
    cluster.wait(lambda: greedy.status().get("paused_pct", 0) > 40, "it to be held")
    assert site.steady.status()["paused_pct"] < 40
    greedy.wait_log("slowed each other for too long, so it is requeued")
    greedy.wait_reason("counts as 100% busy")
    assert site.steady.field("Restarts") == "0"
    greedy.cancel()
    site.steady.cancel()
    kept, evicted = report(site.steady), report(greedy)
    assert (kept["neighbours"], kept["restarts"]) == ([greedy.id], 0)
    assert 0 < kept["shared_pct"] < 100
    assert 4096 <= kept["peak_mem_mib"] <= kept["reserved_mib"] == 5120
    assert evicted["slowdown"] > kept["slowdown"] > 1
    assert evicted["paused_s"] > kept["paused_s"]
    assert evicted["restarts"] == 1
    assert evicted["gpu_hours_saved"] < 0 < kept["gpu_hours_saved"]


def test_a_borrower_is_warned_and_requeued_when_the_owner_wakes(cluster, site):
    unwilling = cluster.submit("--colo -w n1", "true")
    step = cluster.script(f"trap 'echo saved; exit 0' USR1; {TRAIN.format(10, 40, 300)} & wait")
    borrower = cluster.submit(
        "--colo --requeue --signal=USR1@60 -w n1",
        f'[ "$SLURM_RESTART_COUNT" ] && exit; srun sh {step}; touch ran-on',
    )
    after = cluster.submit(f"-d afterany:{borrower.id}", "true")
    borrower.wait_log("training on")
    assert cluster.wait(lambda: borrower.status().get("borrowed_mib"), "its limit") > 75 * 1024
    assert re.search(r"iB reserved, .* GiB lent", cluster.out("colo-status"))
    assert unwilling.field("JobState") == "PENDING"
    unwilling.cancel()
    with cluster.without("dispatcher"):
        (cluster.work / "wake").touch()
        borrower.wait_log(r"(?s)the owner .* needs it.*saved\n")
        borrower.wait_state("PENDING")
    borrower.wait_reason("starts on a GPU of its own")
    assert (site.sleeper.field("JobState"), site.sleeper.field("Restarts")) == ("RUNNING", "0")
    assert after.field("JobState") == "PENDING"
    site.sleeper.cancel()
    borrower.wait_log(r"(?s)saved\n.*it starts again here")
    assert after.wait_ended() == "COMPLETED"
    assert not (cluster.work / "ran-on").exists()


def test_a_loop_of_sbatch_learns_from_its_running_sibling(cluster, site):
    cluster.wait(lambda: site.small.field("RunTime") > "00:00:15", "it to have been observed")
    command = f"exec {TRAIN.format(10, 1, 1)}"
    sibling = cluster.submit("--colo --requeue -w n2", f"LR=0.2 {command}")
    assert re.search(rf"with job {site.small.id} .* 13 GiB.* it borrows", sibling.stderr)
    assert sibling.wait_ended() == "COMPLETED"
    other = cluster.submit("--colo --requeue -w n2", f"MODEL=llama-70b {command}")
    assert " 13 GiB" not in other.stderr
    other.wait_ended()


def test_a_borrower_that_does_not_fit_runs_again_alone_and_nobody_sees_it_fail(cluster, site):
    large = cluster.submit("--colo --requeue -w n2", f"{TRAIN.format(10, 75, 1)} 2>&1 | cat")
    after = cluster.submit(
        f"-d afterok:{large.id} --kill-on-invalid-dep=yes", f"grep steps= *-{large.id}.out"
    )
    large.wait_log("ran out of GPU memory while sharing")
    large.wait_reason("starts on a GPU of its own")
    site.small.cancel()
    assert (large.wait_ended(), after.wait_ended()) == ("COMPLETED", "COMPLETED")

    too_large = cluster.submit("--colo --requeue -w n2", TRAIN.format(10, 90, 1))
    assert (too_large.wait_ended(), too_large.field("Restarts")) == ("FAILED", "0")


def test_a_job_past_its_own_limit_is_told_and_gives_way_once_a_neighbour_comes(cluster):
    each = TRAIN.format(10, 20, 300)  # MPS limits each process, not their sum
    job = cluster.submit("--colo --colo-mem=20G --colo-util=30 -w n3", f"{each} & {each} & wait")
    job.wait_log("more than the 20 GiB of its --colo-mem")
    cluster.wait(lambda: "past its reservation" in cluster.out("colo-status"), "it to be shown")
    job.cancel()
    waits = "until [ -e {} ]; do sleep 0.1; done".format
    options = "--colo --colo-util=30 -w n3 --colo-mem="
    modest = cluster.submit(f"{options}50G", f"{waits('go')}; {TRAIN.format(10, 49, 1)}")
    modest.wait_running()
    job = cluster.submit(f"{options}20G", f"{each} & {each} & wait")
    assert (job.wait_ended(), job.field("Restarts")) == ("CANCELLED", "0")
    assert "the rest is reserved for another job" in job.log()
    (cluster.work / "go").touch()
    assert modest.wait_ended() == "COMPLETED"


def test_a_suspended_borrower_is_requeued_but_not_one_that_withdrew_its_consent(cluster):
    cluster.drain()
    wakes = f"until [ -e grow ]; do sleep 0.2; done; exec {TRAIN.format(5, 38, 300)}"
    owner = cluster.submit("--colo --requeue -w n2", wakes)
    options = "--colo --requeue --colo-mem=21G --colo-util=5 -w n2"
    script = f'[ "$SLURM_RESTART_COUNT" ] || exec {TRAIN.format(5, 21, 300)}'
    suspended, unwilling = (cluster.submit(options, script) for _ in range(2))
    for job in suspended, unwilling:
        job.wait_log("training on")
    cluster.out("scontrol", "suspend", suspended.id)
    cluster.out("scontrol", "update", f"JobId={unwilling.id}", "Requeue=0")
    (cluster.work / "grow").touch()
    suspended.wait_log("so it is requeued")
    owner.cancel()
    assert suspended.wait_ended() == "COMPLETED"
    assert (unwilling.field("JobState"), unwilling.field("Restarts")) == ("RUNNING", "0")
    unwilling.cancel()


def test_a_restored_job_still_has_its_gpu_to_itself(cluster):
    cluster.drain()
    tenant = cluster.submit("--colo --colo-mem=1G -w n1", "sleep 300").wait_running()
    with cluster.without("dispatcher"):
        job = cluster.submit("--colo -w n1", "true")
        cluster.out("colo", "restore")
        cluster.submit("-w n4", "true").wait_ended()  # so Slurm has been through its queue
        assert job.field("JobState") == "PENDING"
        tenant.cancel()
        assert job.wait_ended() == "COMPLETED"
