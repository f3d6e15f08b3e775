"""The stand-in's server and trainer: `python -m ... serve|train CPU SERVICE_MS spin|pytorch`.

Each prints one line when it is ready: the server, its port.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

Work = Callable[[], object]


def _spin(cpu_s: float) -> None:
    until_s = time.thread_time() + cpu_s
    while time.thread_time() < until_s:
        sum(range(100))


def _pytorch_work(role: str, service_s: float) -> Work:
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

    def infer(batches: int) -> None:
        with torch.inference_mode():
            for _ in range(batches):
                model(images)

    if role == "train":
        return train
    infer(20)
    began_s = time.thread_time()
    infer(200)
    return partial(infer, max(1, round(200 * service_s / (time.thread_time() - began_s))))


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


def _main(role: str, cpu: str, service_ms: str, kind: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.sched_setaffinity(0, {int(cpu)})
    service_s = float(service_ms) / 1000
    work = _pytorch_work(role, service_s) if kind == "pytorch" else partial(_spin, service_s)
    if role == "serve":
        _serve(work)
    print(flush=True)
    while True:
        work()


if __name__ == "__main__":
    _main(*sys.argv[1:])
