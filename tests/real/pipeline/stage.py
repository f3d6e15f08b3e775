"""A pipeline under torchrun: `stage.py CHUNKS`.

With the preload, its layers launch kernels on the emulated GPU and it says nothing of its bubbles.
Without, it computes on a core for each stage, and uses `client.idle()`. After each step, a stage
appends to a file when the step began, its length, and for how long the GPU or the core worked.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

from slurm_colo import client
from slurm_colo.sandbox.emulator.driver import DriverContext

MICROBATCHES, LAYERS, KERNEL_S, FORWARD_KERNELS = 4, 8, 0.001, 32
chunks, rank, spent_s = int(sys.argv[1]), int(os.environ["LOCAL_RANK"]), []
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rank]
distributed.init_process_group("gloo")
stages, on_gpu = distributed.get_world_size(), "COLO_PRELOAD_SOCKET" in os.environ
width, rows = (8, 8) if on_gpu else (512, 1024)


def compute(kernels):
    """It waits for them, as a stage must before gloo can send their result."""
    for _ in range(kernels):
        context.launch(KERNEL_S, 1)
    while context.pending:
        context.collect(1)
    spent_s.append(kernels * KERNEL_S)


def launch_kernels(_part, _input, output):
    compute(FORWARD_KERNELS // chunks)
    if output.requires_grad:
        output.register_hook(lambda _: compute(2 * FORWARD_KERNELS // chunks))


def lending_wait(work, wait=schedules._wait_batch_p2p):
    began_s = time.monotonic()
    with client.idle():
        wait(work)
    spent_s.append(time.monotonic() - began_s)


parts = [
    nn.Sequential(*(nn.Linear(width, width) for _ in range(1 if on_gpu else LAYERS // chunks)))
    for _ in range(chunks)
]
if on_gpu:
    context = DriverContext()
    context.allocate(1024)
    for part in parts:
        part.register_forward_hook(launch_kernels)
else:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    schedules._wait_batch_p2p = lending_wait
own = [
    pipelining.PipelineStage(part, rank + n * stages, chunks * stages, torch.device("cpu"))
    for n, part in enumerate(parts)
]
if chunks == 1:
    schedule = pipelining.Schedule1F1B(own[0], MICROBATCHES, nn.functional.mse_loss)
else:
    schedule = pipelining.ScheduleInterleaved1F1B(own, MICROBATCHES, nn.functional.mse_loss)
optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=1e-3)
batch = torch.randn(MICROBATCHES * rows, width)

with Path(f"stage{rank}").open("w", buffering=1) as steps:
    while True:
        began_s = time.monotonic()
        spent_s.clear()
        optimizer.zero_grad()
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
        optimizer.step()
        step_s = time.monotonic() - began_s
        print(began_s, step_s, sum(spent_s) if on_gpu else step_s - sum(spent_s), file=steps)
