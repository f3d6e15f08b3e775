"""A trainer that saves its work on SIGUSR1 and resumes from it. It prints a digest of its weights.

While a file named `hold` exists, it takes its time, so that a test can preempt it.
"""

import hashlib
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

STEPS, CHECKPOINT = 3000, Path("checkpoint.pt")
warnings = []
signal.signal(signal.SIGUSR1, lambda *_: warnings.append(True))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer, first = torch.optim.AdamW(model.parameters()), 0
if CHECKPOINT.exists():
    weights, moments, randomness, first = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    torch.set_rng_state(randomness)
print(f"from step {first}", flush=True)

for step in range(first + 1, STEPS + 1):
    inputs = torch.randn(64, 64)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
    optimizer.step()
    if warnings:
        torch.save(
            (model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), step), CHECKPOINT
        )
        sys.exit(1)
    time.sleep(0.2 * Path("hold").exists())

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights={hashlib.sha256(weights).hexdigest()}")
