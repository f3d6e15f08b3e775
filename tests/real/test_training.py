"""Real PyTorch on two nodes, and under a lease. It computes on the CPU."""

import os
import re
from pathlib import Path

import pytest
from real.test_latency import completed, wait_until

from slurm_colo.sandbox.lifecycle import temporary_sandbox

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def sandbox(sandbox):
    """With the programs on PATH as the usual one has them, but two pool nodes."""
    with temporary_sandbox(2, 2, slurm=os.environ.get("COLO_TEST_SLURM")) as larger:
        yield larger


def weights(job):
    return re.search(r"weights=(\w+)", completed(job))[1]


def test_torchrun_shares_two_nodes_and_ends_with_the_same_weights(cluster):
    light, train = "--colo --colo-mem=10G --colo-util=10", f"{HERE}/train.py --steps 100"
    alone = cluster.submit("--gres=gpu:2", f"torchrun --standalone --nproc-per-node=2 {train}")
    hosts = [
        cluster.submit(f"{light} -w {node}", "exec colo emulate train --util 10 --seconds 900")
        for node in ("n1", "n2")
    ]
    for host in hosts:
        host.wait_log("training on")
    shared = cluster.submit(
        f"{light} -N2 --gpus-per-node=1",
        "srun sh -c 'torchrun --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=127.0.0.1 "
        f"--nproc-per-node=$SLURM_GPUS_PER_NODE {train}'",
    )
    assert weights(shared) == weights(alone)
    gpus = [set(re.findall(r"GPU-[\w-]+", job.log())) for job in (shared, *hosts)]
    assert gpus[0] == gpus[1] | gpus[2]


def test_a_trainer_that_is_preempted_twice_ends_with_the_same_weights(cluster):
    train = f"exec python {HERE}/leased.py"
    alone = weights(cluster.submit("--gres=gpu:1", train))
    (cluster.work / "hold").touch()
    whole = "--colo --colo-mem=70G --colo-util=100 --gres=gpu:2 -w n1"
    job = cluster.submit(f"{whole} --colo-lease=5s --signal=B:USR1@30 --time=1-0", train)
    for restarts in "0", "1":
        wait_until(
            job, lambda n=restarts: job.field("Restarts") == n and job.status().get("memory_mib")
        )
        completed(cluster.submit(f"{whole} --time=1", "true"))
    (cluster.work / "hold").unlink()
    assert weights(job) == alone
    assert job.field("Restarts") == "2"
    assert int(re.search(r"from step (\d+)", job.log())[1]) >= 2
