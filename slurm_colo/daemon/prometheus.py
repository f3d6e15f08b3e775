"""Serves a service's own Prometheus page from its event loop.

The watcher's loop times pauses, and any user of a node can reach its loopback. So there are no
threads, callers are few and brief, and a page is built once a second at most, in short steps.
"""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from prometheus_client import Metric, generate_latest

from slurm_colo.atomic import write_whole
from slurm_colo.config.export import ExportSettings
from slurm_colo.model import host_and_port

log = logging.getLogger(__name__)

Labels = Mapping[str, str]
Collect = Callable[[], Iterable[Metric]]

_FRESH_S = 1.0
_RETRY_S = 10.0
_REQUEST_S = 5.0
_MOST_CALLERS = 16
_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def gauge(name: str, meaning: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    """An unknown reading has no sample."""
    metric = Metric(name, meaning, "gauge")
    for labels, value in samples:
        if value is not None:
            metric.add_sample(name, dict(labels), value)
    return metric


@asynccontextmanager
async def serving(
    settings: ExportSettings, port: int, name: str, collect: Collect
) -> AsyncIterator[None]:
    """Serve in the background. Nothing that goes wrong here stops the service."""
    task = asyncio.create_task(_Page(collect).serve(settings, port, name))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@dataclass
class _One:
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


class _Page(web.Server):
    def __init__(self, collect: Collect) -> None:
        unheard = logging.Logger(__name__, logging.CRITICAL)  # else any user could fill the log
        super().__init__(self._answer, logger=unheard, access_log=None, auto_decompress=False)
        self._collect = collect
        self._body, self._built_s = b"", -math.inf
        self._building = asyncio.Lock()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        asyncio.get_running_loop().call_later(_REQUEST_S, transport.abort)
        for oldest in self.connections[:-_MOST_CALLERS]:  # so that idlers cannot keep others out
            oldest.force_close()

    async def serve(self, settings: ExportSettings, port: int, name: str) -> None:
        if not settings.enabled:
            return
        server = await self._listen(settings.host, port)
        address = host_and_port(*server.sockets[0].getsockname()[:2])
        log.info("metrics are at http://%s/metrics", address)
        if settings.targets_dir:
            _publish(Path(settings.targets_dir, f"{name}.json"), address)
        try:
            await asyncio.Future()
        finally:
            server.close()
            for caller in self.connections:
                caller.force_close()

    async def _listen(self, host: str, port: int) -> asyncio.Server:
        loop, level = asyncio.get_running_loop(), logging.WARNING
        while True:
            try:
                return await loop.create_server(self, host, port, backlog=_MOST_CALLERS)
            except (OSError, UnicodeError) as error:
                advice = "free the port, or change [export] in colo.toml"
                log.log(level, "no metrics on %s:%d for now (%s); %s", host, port, error, advice)
                level = logging.DEBUG
            await asyncio.sleep(_RETRY_S)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        response = web.Response(status=404, text="Ask for GET /metrics.\n")
        if (request.method, request.path) == ("GET", "/metrics"):
            response = web.Response(body=await self._current(), headers={"Content-Type": _TYPE})
        response.force_close()
        return response

    async def _current(self) -> bytes:
        async with self._building:
            if time.monotonic() > self._built_s + _FRESH_S:
                parts = []
                for metric in self._collect():
                    parts.append(generate_latest(_One(metric)))
                    await asyncio.sleep(0)
                self._body, self._built_s = b"".join(parts), time.monotonic()
        return self._body


def _publish(path: Path, address: str) -> None:
    """The file outlives the service, so that Prometheus shows it as down and not as gone."""
    labels = {"instance": path.stem}
    text = json.dumps([{"targets": [address], "labels": labels}]) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.encode(), 0o644)
    except OSError as error:
        log.warning("cannot write %s (%s); check [export] targets_dir", path, error.strerror)
