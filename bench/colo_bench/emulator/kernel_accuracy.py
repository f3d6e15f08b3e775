"""Tally's pairs under MPS again, with trainers that run single kernels.

Nobody has published the kernels of Tally's trainers, so a pair's prediction is the median over
whatever steps are given. One constant is fitted, and never to the trainer that is being predicted.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from colo_bench.emulator.kernels import Kernel, runs
from colo_bench.emulator.measured import TallyRun
from slurm_colo.sandbox.emulator.device import INFERENCE_WIDTH, Device, Physics, Run

_USUAL_BLOCKS_S = [5e-6 * 2 ** (step / 2) for step in range(13)]
_MOST_REQUESTS, _MOST_SERVED_S = 300, 1.5


class Prediction(NamedTuple):
    run: TallyRun
    usual_block_s: float  # fitted to the other trainers' pairs
    mean_ratio: float
    p99_ratio: float


def held_out(pairs: Sequence[TallyRun], steps: Sequence[Sequence[Kernel]]) -> Iterator[Prediction]:
    joined = [list(runs(step)) for step in steps]

    @cache
    def predict(run: TallyRun, block_s: float) -> Prediction:
        each = [_stretches(run, step, Physics(usual_block_s=block_s)) for step in joined]
        p99 = median(float(np.percentile(stretches, 99)) for stretches in each)
        return Prediction(run, block_s, median(map(fmean, each)), p99)

    def fit(known: list[TallyRun]) -> float:
        errors = [
            sum(np.log(predict(run, block_s).p99_ratio / run.p99_ratio) ** 2 for run in known)
            for block_s in _USUAL_BLOCKS_S
        ]
        return _USUAL_BLOCKS_S[int(np.argmin(errors))]

    for run in pairs:
        others = [other for other in pairs if other.trainer != run.trainer]
        yield predict(run, fit(others) if others else Physics().usual_block_s)


def _stretches(run: TallyRun, step: Sequence[Run], physics: Physics) -> list[float]:
    """Each request comes at a random moment of the trainer's step, or of its host's work."""
    chance = random.Random(0)
    host_s = sum(each.work_s for each in step) * (1 / run.trainer_util - 1)
    cycle = [*step, Run(host_s, 0, 0)]  # a launch of no width slows nobody
    count = max(1, min(_MOST_REQUESTS, int(_MOST_SERVED_S / run.service_s)))
    stretches = []
    for place in chance.choices(range(len(cycle)), [each.work_s for each in cycle], k=count):
        gpu = Device(physics=physics)
        trainer, model = gpu.connect("mps"), gpu.connect("mps")
        gpu.launch(model, run.service_s, INFERENCE_WIDTH)
        left = chance.random()
        while model.queue:
            if not trainer.queue:
                work_s, width, block_s = cycle[place % len(cycle)]
                gpu.launch(trainer, work_s * left, width, block_s=block_s)
                place, left = place + 1, 1.0
            gpu.advance(gpu.next_completion_s())
        stretches.append(gpu.now_s / run.service_s)
    return stretches
