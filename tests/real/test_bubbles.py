"""Fillers in the bubbles of torch.distributed.pipelining. It prints the figures in results.md.

The fillers work and rest in turns, so that the machine's changing speed weighs on both alike.
"""

import os
import re
from pathlib import Path
from statistics import mean, stdev

import pytest
from real.test_latency import wait_until

from slurm_colo.sandbox.lifecycle import temporary_sandbox

PROGRAMS = Path(__file__).parent / "pipeline"
PHASE_S, TRIALS = 4, int(os.environ.get("COLO_TEST_TRIALS", "8"))


@pytest.fixture(scope="module", params=["cpu", "emulator"])
def sandbox(sandbox, request):
    """With the programs on PATH as the usual one has them."""
    if request.param == "cpu":
        yield sandbox
        return
    with (
        temporary_sandbox(1, 2, slurm=os.environ.get("COLO_TEST_SLURM"), preload=True) as preloaded,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # the stage opens its own GPU
        yield preloaded


def work_s(filler):
    return {int(n): float(s) for n, s in re.findall(r"worked (\d+) (\S+)\n", filler.log())}


def steps_in(folder, phase):
    """The mean length of the steps that lie wholly in it, and the share of that which is idle."""
    lines = [line for rank in (0, 1) for line in (folder / f"stage{rank}").read_text().splitlines()]
    steps = [
        (step_s, busy_s)
        for began_s, step_s, busy_s in (map(float, line.split()) for line in lines)
        if phase * PHASE_S <= began_s <= (phase + 1) * PHASE_S - step_s
    ]
    step_s, busy_s = map(mean, zip(*steps, strict=True))
    return step_s, 1 - busy_s / step_s


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_filler_gets_a_pipelines_bubbles(cluster, chunks):
    options = "--colo --colo-mem=8G -w n1"
    host = cluster.submit(
        f"{options} --gres=gpu:2 --colo-slowdown=1.03 --colo-util=80",
        f"exec torchrun --standalone --nproc-per-node=2 {PROGRAMS}/stage.py {chunks}",
    )
    wait_until(host, lambda: host.status().get("protected"))
    fill = f"exec python {PROGRAMS}/filler.py {PHASE_S}"
    fillers = [
        cluster.submit(f"{options} --colo-util=100 --colo-slowdown=9", fill) for _ in range(2)
    ]
    for filler in fillers:
        wait_until(filler, lambda each=filler: len(work_s(each)) > TRIALS + 3)
    assert {filler.gpu() for filler in fillers} == {("n1", "0"), ("n1", "1")}
    first, second = map(work_s, fillers)
    trials = []
    for phase in sorted(first.keys() & second.keys())[-TRIALS - 1 : -1]:
        before, (step_s, left), after = (steps_in(cluster.work, phase + n) for n in (-1, 0, 1))
        alone_s, idle = map(mean, zip(before, after, strict=True))
        filled = (first[phase] + second[phase]) / (2 * PHASE_S)
        trials.append((alone_s, idle, left, filled, step_s / alone_s - 1))
    alone_s, idle, left, filled, slowed = map(mean, zip(*trials, strict=True))
    error = 2 * stdev(trial[-1] for trial in trials) / len(trials) ** 0.5
    formula = 1 / (4 * chunks)
    print(
        f"\n{chunks} chunks: a step takes {alone_s:.3f} s; bubbles are {idle / (1 - idle):.3f} of "
        f"compute, and {formula:.3f} by the formula; fillers get {filled / left:.0%} of them, "
        f"which is {filled / (1 - left) / formula:.0%} of the formula's, and slow the pipeline by "
        f"{slowed:.1%} ± {error:.1%}"
    )
    assert 0 < filled < 1.5 * idle  # a filler that was never held would take half of the time
