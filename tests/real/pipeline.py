"""A pipeline under torchrun, with a CPU core for each stage's GPU: `pipeline.py CHUNKS`.

After each step, every stage appends when it began, its length and its idle time to a file.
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

MICROBATCHES, LAYERS, WIDTH, ROWS = 4, 8, 512, 1024
chunks, rank, idle_s = int(sys.argv[1]), int(os.environ["LOCAL_RANK"]), []
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rank]
distributed.init_process_group("gloo")
stages = distributed.get_world_size()


def lending_wait(work, wait=schedules._wait_batch_p2p):
    began_s = time.monotonic()
    with client.idle():
        wait(work)
    idle_s.append(time.monotonic() - began_s)


schedules._wait_batch_p2p = lending_wait
parts = [
    nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS // chunks)))
    for _ in range(chunks)
]
own = [
    pipelining.PipelineStage(part, rank + n * stages, chunks * stages, torch.device("cpu"))
    for n, part in enumerate(parts)
]
if chunks == 1:
    schedule = pipelining.Schedule1F1B(own[0], MICROBATCHES, nn.functional.mse_loss)
else:
    schedule = pipelining.ScheduleInterleaved1F1B(own, MICROBATCHES, nn.functional.mse_loss)
optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=1e-3)
batch = torch.randn(MICROBATCHES * ROWS, WIDTH)

with Path(f"stage{rank}").open("w", buffering=1) as steps:
    while True:
        began_s = time.monotonic()
        idle_s.clear()
        optimizer.zero_grad()
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
        optimizer.step()
        print(began_s, time.monotonic() - began_s, sum(idle_s), file=steps)
