"""The kernels of one training step: measured by others, or generated."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_colo.model import ColoError
from slurm_colo.sandbox.emulator.device import Run
from slurm_colo.tables.table import Table

_TRACED_SMS = 80  # of a V100


class Kernel(NamedTuple):
    name: str
    work_s: float
    sms: float  # that its blocks would fill if all ran at once

    @property
    def width(self) -> float:
        return min(1.0, self.sms / _TRACED_SMS)

    @property
    def block_s(self) -> float:
        """Its blocks run in waves."""
        return self.work_s / math.ceil(self.sms / _TRACED_SMS)


def read_steps(folder: Path) -> dict[str, list[Kernel]]:
    """Orion's traces: a CSV file for each model, with each kernel's Duration in nanoseconds."""
    steps = {}
    for path in sorted(folder.glob("*.csv*")):
        table = Table(path, ["name", "duration", "sm_usage"])
        steps[path.name.partition(".")[0]] = kernels = [
            Kernel(
                name,
                table.number("Duration", duration, 1, 1e10) / 1e9,
                max(1, table.number("SM_usage", sms, 0, 1e12)),
            )
            for name, duration, sms in table
        ]
        if not kernels:
            raise ColoError(f"{path} lists no kernel; restore the published file")
    if not steps:
        raise ColoError(f"{folder} has no CSV file; give a folder of Orion's kernel traces")
    return steps


def generated_step(seed: int, count: int = 1000) -> list[Kernel]:
    """Most last microseconds, and a few a millisecond or two."""
    chance = random.Random(seed)
    works_s = (min(2e-6 + 15e-6 * chance.lognormvariate(0, 2), 2.5e-3) for _ in range(count))
    return [
        Kernel(f"kernel {number}", work_s, 1 + work_s * 1e6 * chance.uniform(0.5, 8))
        for number, work_s in enumerate(works_s)
    ]


def runs(kernels: Sequence[Kernel], least_s: float = 0.00025) -> Iterator[Run]:
    """Short kernels are joined, since the emulator's cost is for each launch."""
    work_s = wide_s = blocking = 0.0
    for left, kernel in enumerate(kernels, 1 - len(kernels)):
        work_s += kernel.work_s
        wide_s += kernel.work_s * kernel.width
        blocking += kernel.work_s * kernel.width * kernel.block_s
        if work_s >= least_s or not left:
            yield Run(work_s, min(1.0, wide_s / work_s), blocking / wide_s)
            work_s = wide_s = blocking = 0.0
