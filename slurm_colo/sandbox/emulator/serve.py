"""The emulated inference server: one request at a time on the GPU, in order of arrival."""

import asyncio
import contextlib
import signal
import socket
import time
from collections import deque

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from slurm_colo.sandbox.emulator.cuda import AnyContext
from slurm_colo.sandbox.emulator.device import INFERENCE_WIDTH
from slurm_colo.sandbox.emulator.wire import EmulatorError

# Bucket edges in service times: 5% apart where an SLO is likely to lie, then 25%.
_EDGES = [1.05**k for k in range(34)] + [5 * 1.25**k for k in range(1, 25)]


class Server:
    def __init__(self, context: AnyContext, service_s: float) -> None:
        self._context, self._service_s = context, service_s
        self._requests: deque[asyncio.Future[bool]] = deque()  # each learns whether it ran
        self._stop = asyncio.Event()
        self._failure: EmulatorError | None = None
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "request_latency_seconds",
            "Time from a request's arrival to its answer, queueing included.",
            buckets=[float(f"{edge * service_s:.3g}") for edge in _EDGES],
            registry=self._registry,
        )
        waiting = Gauge("requests_waiting", "Requests behind the running one.", registry=None)
        waiting.set_function(lambda: max(0, len(self._requests) - 1))
        self._registry.register(waiting)

    async def run(self, listener: socket.socket, seconds: float | None) -> None:
        """Serve until SIGTERM or for `seconds`, then finish the requests under way."""
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._stop.set)
        loop.add_reader(self._context, self._collect)
        app = web.Application()
        app.add_routes([web.post("/infer", self._infer), web.get("/metrics", self._metrics)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
        await runner.cleanup()
        if self._failure:
            raise self._failure

    async def _infer(self, request: web.Request) -> web.Response:
        arrived_s = time.monotonic()
        if self._failure is None:
            self._requests.append(asyncio.get_running_loop().create_future())
            self._context.launch(self._service_s, INFERENCE_WIDTH)
            if await asyncio.shield(self._requests[-1]):
                latency_s = time.monotonic() - arrived_s
                self._latency.observe(latency_s)
                return web.json_response({"latency_ms": round(latency_s * 1000, 3)})
        return web.json_response({"error": str(self._failure)}, status=500)

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    def _collect(self) -> None:
        try:
            for _ in range(self._context.collect(0)):
                self._requests.popleft().set_result(True)
        except EmulatorError as error:
            self._failure = error
            asyncio.get_running_loop().remove_reader(self._context)
            while self._requests:
                self._requests.popleft().set_result(False)
            self._stop.set()
