"""Requests to an emulated inference server, with their latency as the client saw it."""

import http.client
import random
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Self


def free_ports() -> Iterator[int]:
    """Below the range that the kernel hands out, so that none is taken before we use it."""
    for port in random.sample(range(10_000, 20_000), 2000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                _reserve(probe)
            except OSError:
                continue
        yield port


def _reserve(probe: socket.socket) -> None:
    """Leave its port in TIME_WAIT: for a minute other probes fail on it, though servers do not."""
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.listen()
    with socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()


def free_port() -> int:
    return next(free_ports())


def infer_ms(port: int) -> float | None:
    """One request's latency, or None if it failed."""
    started_s = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("POST", "/infer")
        response = connection.getresponse()
        response.read()
        if response.status == 200:
            return (time.perf_counter() - started_s) * 1000
    return None


class Traffic:
    """Sends requests while entered, without waiting for replies. `rate_hz` may be changed."""

    def __init__(self, port: int, rate_hz: float) -> None:
        self.rate_hz = rate_hz
        self.latencies_ms: list[float] = []
        self.failures = 0
        self._port = port
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._send)]

    def __enter__(self) -> Self:
        self._threads[0].start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _send(self) -> None:
        gaps = random.Random(0)
        while not self._done.wait(gaps.uniform(0.2, 1.8) / self.rate_hz):
            self._threads.append(threading.Thread(target=self._request))
            self._threads[-1].start()

    def _request(self) -> None:
        if (latency_ms := infer_ms(self._port)) is None:
            self.failures += 1
        else:
            self.latencies_ms.append(latency_ms)
