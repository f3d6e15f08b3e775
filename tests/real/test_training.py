"""Real PyTorch on two nodes, under a lease, and in a pipeline. It computes on the CPU."""

import os
import re
import time
from pathlib import Path
from statistics import mean, median

import pytest
from real.test_latency import completed, wait_until

from slurm_colo.lab.sandbox.lifecycle import temporary_sandbox

HERE = Path(__file__).parent
FILLER = """
import os
from slurm_colo.lab.emulator.cuda import Context
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["SLURM_JOB_GPUS"])]])
context = Context()
context.allocate(1024)
while True:
    pass
"""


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


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_filler_gets_a_pipelines_bubbles(cluster, chunks):
    """It prints the figures in results.md. Trials with and without fillers take turns."""
    options = "--colo --colo-mem=8G -w n1"
    host = cluster.submit(
        f"{options} --gres=gpu:2 --colo-slowdown=1.03 --colo-util=80",
        f"exec torchrun --standalone --nproc-per-node=2 {HERE}/pipeline.py {chunks}",
    )
    wait_until(host, lambda: host.status().get("protected"))
    (cluster.work / "filler.py").write_text(FILLER)
    filling = f"{options} --colo-util=100 --colo-slowdown=9"

    def steps(since_s):
        lines = [(cluster.work / f"stage{rank}").read_text().splitlines() for rank in (0, 1)]
        found = [[tuple(map(float, line.split())) for line in each] for each in lines]
        return [[step for step in each if step[0] > since_s] for each in found]

    def trial(processes):
        time.sleep(3)
        began_s, before_s = time.monotonic(), sum(each.cpu_times().user for each in processes)
        time.sleep(20)
        filled_s = sum(each.cpu_times().user for each in processes) - before_s
        filled = filled_s / (2 * (time.monotonic() - began_s))
        both = [step for stage in steps(began_s) for step in stage]
        return (
            median(s[1] for s in both),
            mean(s[2] for s in both) / mean(s[1] for s in both),
            filled,
        )

    wait_until(host, lambda: (cluster.work / "stage1").exists() and len(steps(0)[1]) > 15)
    alone, shared = [], []
    for _ in range(3):
        alone.append(trial([]))
        fillers = [cluster.submit(filling, "exec python filler.py") for _ in range(2)]
        for filler in fillers:
            wait_until(filler, lambda each=filler: each.status().get("memory_mib"))
        assert {filler.gpu() for filler in fillers} == {("n1", "0"), ("n1", "1")}
        shared.append(trial([filler.process("filler.py") for filler in fillers]))
        for filler in fillers:
            filler.cancel()
    (step_s, idle, _), (slower_s, _, filled) = (
        map(median, zip(*each, strict=True)) for each in (alone, shared)
    )
    formula = 1 / (chunks * 4)
    print(
        f"\n{chunks} chunks: a step takes {step_s:.3f} s; bubbles are {idle / (1 - idle):.3f} of "
        f"compute, and {formula:.3f} by the formula; fillers get {filled / idle:.0%} of them, and "
        f"slow the pipeline by {slower_s / step_s - 1:.1%}. Trials: {alone} {shared}"
    )
    assert 0 < filled < 2 * idle  # a filler that was never held would take half of its core
