"""What the recipes need only in order to be tested."""

import hashlib
import time
from pathlib import Path

import torch


def data():
    """One batch for each epoch, so that a checkpoint holds all that a run depends on."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(64, 8, generator=generator)
    return inputs, inputs.sum(1, keepdim=True)


def linger():
    """While a file named `hold` exists a step is slow, so that a test can interrupt the run."""
    time.sleep(0.5 * Path("hold").exists())


def digest(model):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return hashlib.sha256(weights).hexdigest()[:16]


def fit(rate, steps=200):
    torch.manual_seed(0)
    model, (inputs, targets) = torch.nn.Linear(8, 1), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        linger()
    return loss.item()


if __name__ == "__main__":
    print(f"result={fit(0.01)}")
