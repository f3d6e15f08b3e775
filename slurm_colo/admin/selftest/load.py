"""A client that sends each request when it is due, whether or not earlier ones were answered."""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from statistics import fmean

from slurm_colo.model import ColoError

POST = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n"
_PATIENCE_S = 300.0


def poisson(rate_per_s: float, duration_s: float, seed: int) -> list[float]:
    rng, arrivals_s, at_s = random.Random(seed), [], 0.0
    while (at_s := at_s + rng.expovariate(rate_per_s)) < duration_s:
        arrivals_s.append(at_s)
    return arrivals_s


def statistic(values: Sequence[float], percentile: float | None) -> float:
    """The mean, or the nearest-rank percentile."""
    if percentile is None:
        return fmean(values)
    return sorted(values)[max(0, math.ceil(len(values) * percentile / 100 - 1e-9) - 1)]


async def offer(port: int, arrivals_s: Sequence[float]) -> list[float]:
    """Each request's latency in ms, counted from when it was due."""
    began_s, requests = time.monotonic(), []
    for arrival_s in arrivals_s:
        await asyncio.sleep(began_s + arrival_s - time.monotonic())
        requests.append(asyncio.create_task(_request(port, began_s + arrival_s)))
    try:
        return await asyncio.wait_for(asyncio.gather(*requests), _PATIENCE_S)
    except OSError as error:
        raise ColoError(f"a request failed ({error!r}); try a lighter load") from error


async def warm_up(port: int) -> None:
    """Control starts at a job's first completed request, so the first few are not measured."""
    await offer(port, [0.0, 0.2, 0.4])


async def _request(port: int, due_s: float) -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(POST)
    head = await reader.readline()
    latency_ms = (time.monotonic() - due_s) * 1000
    writer.close()
    if not head.startswith(b"HTTP/1.1 2"):
        raise ConnectionError(head)
    return latency_ms
