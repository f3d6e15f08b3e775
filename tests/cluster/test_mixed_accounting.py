"""Tickets on a mixed node, under a real slurmdbd's limits."""

import os

import pytest
from cluster.accounted import accounted_sandbox, make_lab

LARGE = "--colo --colo-mem=60G --colo-util=10 --no-requeue"  # so it lends nothing
FOREVER = "exec sleep 600"


@pytest.fixture(scope="module")
def sandbox():
    release = max(os.environ.get("COLO_TEST_SLURM", ""), "24.11")
    with accounted_sandbox(release, mixed=True) as sandbox:
        yield sandbox


def test_a_ticket_is_not_billed_to_its_job_and_takes_no_job_past_a_limit(cluster):
    ours, theirs = make_lab(cluster, qos="MaxTRESPerUser=gres/gpu=1"), make_lab(cluster)
    full = cluster.submit(f"--gres=gpu:8 {theirs}", FOREVER).wait_running()
    first, over = (cluster.submit(f"{LARGE} {ours}", FOREVER) for _ in range(2))
    over.wait_reason("queues with the ordinary jobs")
    full.cancel()
    first.wait_running()
    over.wait_reason("has used 1 of 1 GPUs")
    cluster.wait(lambda: "colo-ticket" not in cluster.out("squeue", "-o", "%j"), "tickets to go")
    cluster.submit(f"--gres=gpu:7 {theirs}", FOREVER).wait_running()

    query = "sacct", "-nPX", ours.split()[0].replace("account", "accounts"), "-o", "JobID,AllocTRES"
    billed = cluster.wait(
        lambda: [line for line in cluster.out(*query).split() if "billing=" in line], "sacct"
    )
    assert [line.partition(",")[0] for line in billed] == [f"{first.id}|billing=75"]
    first.cancel()
    over.wait_running()
