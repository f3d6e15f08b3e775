"""An ordinary data-parallel trainer, which knows nothing of slurm-colo.

It ends after --steps, or once a file named `stop` exists, and prints a digest of its weights.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--local_rank")  # from DeepSpeed's launcher
steps = parser.parse_args().steps

if "RANK" in os.environ:
    distributed.init_process_group("gloo")
else:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
torch.manual_seed(distributed.get_rank())
layers = nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for step in range(1, steps + 1):
    inputs = torch.randn(256, 256)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
    optimizer.step()
    stop = torch.tensor(int(Path("stop").exists()))
    distributed.all_reduce(stop)
    if stop:
        break
    if step == 1:
        print("training", flush=True)

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
assert abs(weights).max() < 100, "training diverged"
if distributed.get_rank() == 0:
    digest = hashlib.sha256(weights).hexdigest()
    print(f"ranks={distributed.get_world_size()} steps={step} weights={digest}", flush=True)
distributed.destroy_process_group()
