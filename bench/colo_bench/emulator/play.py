"""An emulated job that follows a trace: `python -m colo_bench.emulator.play FILE`.

The file is JSON: the seconds of a step, and each step's load (0 to 1) and memory in MiB. All of the
job's GPUs do the same, and it keeps the pace of the slowest. Under the preload it has one GPU.
"""

import json
import os
import sys
import time
from pathlib import Path

from slurm_colo.sandbox.emulator.cuda import open_context
from slurm_colo.sandbox.emulator.device import TRAINING_WIDTH

_SLICES = 4  # of a step, so that a reading of a second sees its load
_PREFETCHED = 2  # slices that get ready while the GPU is behind, as in the emulated trainer


def play(step_s: float, loads: list[float], sizes_mib: list[int]) -> None:
    contexts, held_mib, slice_s = [], 0, step_s / _SLICES
    for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if any(sizes_mib) else ():
        os.environ["CUDA_VISIBLE_DEVICES"] = device
        contexts.append(open_context())
    due_s = time.monotonic()
    for load, size_mib in zip(loads, sizes_mib, strict=True):
        for context in contexts if size_mib != held_mib else ():
            context.allocate(size_mib - held_mib)
        held_mib = size_mib
        for _ in range(_SLICES):
            for context in contexts if load else ():
                context.launch(load * slice_s, TRAINING_WIDTH)
            for context in contexts:
                while context.pending:
                    context.collect(slice_s)
            due_s = max(due_s + slice_s, time.monotonic() - _PREFETCHED * slice_s)
            time.sleep(max(due_s - time.monotonic(), 0))


if __name__ == "__main__":
    play(*json.loads(Path(sys.argv[1]).read_text()))
