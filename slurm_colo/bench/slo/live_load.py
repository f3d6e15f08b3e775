"""A client that sends each request when it is due, whether or not earlier ones were answered."""

import asyncio
import time
from collections.abc import Sequence

from slurm_colo.model import ColoError

POST = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n"
_PATIENCE_S = 300.0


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
