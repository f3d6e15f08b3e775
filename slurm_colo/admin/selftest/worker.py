"""A process with one CUDA context. It answers each order on stdin with a line of JSON.

It exits when its stdin closes, after the step or request under way, so that MPS is not left with
work outstanding.
"""

import json
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Generator

import msgspec

from slurm_colo.gpu.cuda import Cuda, Marked
from slurm_colo.gpu.cuda_types import Gpu
from slurm_colo.model import ColoError

_BURST = 500


def _say(**message: object) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


def _order_waits(timeout_s: float | None, *other_fds: int) -> bool:
    return 0 in select.select([0, *other_fds], [], [], timeout_s)[0]


class Orders:
    """An order is the name of a method. One that goes on after its answer yields that."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._step_ends_s: list[float] = []
        self._span_s = 0.0, 0.0

    def allocate(self, mib: int) -> bool:
        return self._gpu.allocate(mib)

    def create(self, mib: int) -> bool | None:
        try:
            return self._gpu.create(mib)
        except ColoError:  # this driver or GPU cannot
            return None

    def mark(self, mib: int) -> None:
        self._marked = Marked(self._cuda(), mib)

    def verify(self) -> None:
        self._marked.verify()

    def export(self) -> str:
        return self._marked.export().hex()

    def open(self, handle: str, mib: int) -> None:
        self._marked = Marked(self._cuda(), mib, bytes.fromhex(handle))

    def peer(self) -> bool:
        """From now on the second GPU verifies. Answers whether it can reach the first."""
        if other := self._cuda().peer():
            self._marked.use_from(other)
        return bool(other)

    def _cuda(self) -> Cuda:
        if not isinstance(self._gpu, Cuda):
            raise ColoError("this check needs the CUDA driver")
        return self._gpu

    def launch_s(self) -> float:
        """The host's time for one launch, in a burst that fits the GPU's queue."""
        began_s = time.perf_counter()
        self._gpu.start(1, _BURST)
        took_s = time.perf_counter() - began_s
        self._gpu.finish()
        return took_s / _BURST

    def span(self) -> tuple[float, float]:
        """When the last `train` began its counted steps, and when the GPU had done them."""
        return self._span_s

    def memory(self) -> tuple[int, int]:
        return self._gpu.memory()

    def start(self, rounds: int, kernels: int) -> float:
        began_s = time.monotonic()
        self._gpu.start(rounds, kernels)
        return began_s

    def finish(self) -> float:
        return self._gpu.finish()

    def run(self, rounds: int, kernels: int) -> tuple[float, float]:
        began_s = time.monotonic()
        gpu_s = self._work(rounds, kernels)
        return gpu_s, time.monotonic() - began_s

    def train(self, rounds: int, kernels: int) -> Generator[None, None, None]:
        """Answers after the first step, and goes on until the next order."""
        self._step(rounds, kernels)
        self._drain()
        self._step_ends_s, began_s = [], time.monotonic()
        yield
        while not _order_waits(0):
            self._step(rounds, kernels)
            self._step_ends_s.append(time.monotonic())
        self._drain()
        self._span_s = began_s, time.monotonic()

    def steps(self) -> list[float]:
        return self._step_ends_s

    def serve(self, rounds: int, kernels: int) -> Generator[int, None, None]:
        """Answers with its port, and serves one request at a time until the next order."""
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            yield listener.getsockname()[1]
            while not _order_waits(None, listener.fileno()):
                with listener.accept()[0] as connection:
                    connection.settimeout(5)
                    try:
                        if connection.recv(4096):
                            self._request(rounds, kernels)
                            connection.sendall(b"HTTP/1.1 204 OK\r\nConnection: close\r\n\r\n")
                    except OSError:
                        continue  # the caller has gone

    def checkpoint(self, step: str, pid: int) -> None:
        self._gpu.checkpoint(step, pid)

    def load(self) -> str | None:
        """Prepare the steps and requests. Returns the version of the library that makes them."""
        return None

    def _step(self, rounds: int, kernels: int) -> None:
        self._work(rounds, kernels)

    def _drain(self) -> None:
        """Wait for what steps have left queued."""

    def _request(self, rounds: int, kernels: int) -> None:
        self._work(rounds, kernels)

    def _work(self, rounds: int, kernels: int) -> float:
        self._gpu.start(rounds, kernels)
        return self._gpu.finish()


def main(open_gpu: Callable[[], Gpu], kind: type[Orders] = Orders) -> None:
    try:
        gpu = open_gpu()
        _say(answer=gpu.attachment())
        orders = kind(gpu)
        for line in os.fdopen(0, "rb", buffering=0):  # select can't see into a buffer
            name, *arguments = json.loads(line)
            result = getattr(orders, name)(*arguments)
            for answer in result if isinstance(result, Generator) else [result]:
                _say(answer=answer)
    except ColoError as error:
        _say(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(Cuda)
