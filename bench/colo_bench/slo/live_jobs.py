"""The stand-in's server and trainer: `python -m ... serve|train|time CPU UNITS spin|pytorch`.

A request is UNITS milliseconds of spinning, or UNITS batches of PyTorch. Each role prints one line
when it is ready: `serve` its port, and `time` the milliseconds that a request takes.
"""

import os
import socket
import statistics
import sys
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial

Work = Callable[[], object]


def _spin(cpu_s: float) -> None:
    until_s = time.thread_time() + cpu_s
    while time.thread_time() < until_s:
        sum(range(100))


def _pytorch_work(role: str, batches: int) -> Work:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    nn = torch.nn
    blocks = [m for inputs in (3, 32, 32) for m in (nn.Conv2d(inputs, 32, 3), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def infer() -> None:
        with torch.inference_mode():
            for _ in range(batches):
                model(images)

    return train if role == "train" else infer


def _serve(work: Work) -> None:
    """One request at a time, in order: the listen queue is the server's queue."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            with listener.accept()[0] as connection:
                if connection.recv(4096):
                    work()
                    connection.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")


def _end_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def _main(role: str, cpu: str, units: str, kind: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.sched_setaffinity(0, {int(cpu)})
    work = (
        _pytorch_work(role, int(units))
        if kind == "pytorch"
        else partial(_spin, float(units) / 1000)
    )
    if role == "serve":
        _serve(work)
    if role == "time":
        times_s = timeit.repeat(work, timer=time.thread_time, number=1)
        print(1000 * statistics.median(times_s), end="")
    print(flush=True)
    while True:
        work()


if __name__ == "__main__":
    _main(*sys.argv[1:])
