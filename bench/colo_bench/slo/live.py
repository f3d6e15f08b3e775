"""The CPU stand-in: a server and trainers share one core, as they would a GPU.

Nothing is modelled. Requests go through `colo proxy`, and the watcher's own loop sends the signals.
The load, the proxy and the watcher use the other cores, if there are any.
"""

import asyncio
import importlib.util
import math
import os
import time
from collections.abc import Sequence
from functools import cache

import psutil

from slurm_colo.admin.selftest.load import offer, warm_up
from slurm_colo.admin.selftest.rig import Node, running_node
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import ColoError, Options, Role, Slo
from slurm_colo.plan.serving.outcome import Outcome

_JOBS = "colo_bench.slo.live_jobs"


def run_live(
    arrivals_s: Sequence[float],
    duration_s: float,
    service_ms: float,
    *,
    trainers: int,
    slo: Slo | None,
    settings: ControlSettings,
    pytorch: bool = False,
) -> Outcome:
    """One run in real time. Training speed is the trainers' CPU time in each second."""
    if pytorch and not importlib.util.find_spec("torch"):
        raise ColoError("PyTorch is not installed; run `pip install torch` in this environment")
    cpus = os.sched_getaffinity(0)
    work = (_batches(max(cpus), service_ms), "pytorch") if pytorch else (service_ms, "spin")

    async def run() -> Outcome:
        async with running_node(settings) as node:
            trial = _Trial(node)
            await trial.start_jobs(slo, trainers, (max(cpus), *work))
            return await trial.measure(arrivals_s, duration_s)

    os.sched_setaffinity(0, cpus - {max(cpus)} or cpus)
    try:
        return asyncio.run(run())
    finally:
        os.sched_setaffinity(0, cpus)


@cache
def _batches(cpu: int, service_ms: float) -> int:
    """How many make a request of that length. Timed once, so that every run does the same work."""

    async def time_ms(batches: int) -> float:
        async with running_node(ControlSettings()) as node:
            return float((await node.start(_JOBS, "time", cpu, batches, "pytorch"))[1])

    return max(1, round(100 * service_ms / asyncio.run(time_ms(100))))


class _Trial:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._trainers: dict[int, psutil.Process] = {}
        self._state: str | None = None

    async def start_jobs(self, slo: Slo | None, trainers: int, arguments: Sequence[object]) -> None:
        server, port = await self._node.start(_JOBS, "serve", *arguments)
        proxy, self._port = await self._node.start_proxy(int(port))
        self._server_id = self._node.add_job(Options(Role.INFER, slo=slo), server.pid, proxy.pid)
        for _ in range(trainers):
            child, _ = await self._node.start(_JOBS, "train", *arguments)
            self._trainers[self._node.add_job(Options(), child.pid)] = psutil.Process(child.pid)
        await warm_up(self._port)

    async def measure(self, arrivals_s: Sequence[float], duration_s: float) -> Outcome:
        began_s, paused_before_s = time.monotonic(), self._paused_s()
        latencies_ms, speeds = await asyncio.gather(
            offer(self._port, arrivals_s), self._sample(began_s, math.ceil(duration_s))
        )
        paused_pct = 100 * (self._paused_s() - paused_before_s) / (time.monotonic() - began_s)
        return Outcome(arrivals_s, latencies_ms, speeds, self._state, paused_pct)

    async def _sample(self, began_s: float, seconds: int) -> list[float]:
        speeds, used_s = [], self._trained_s()
        for second in range(seconds):
            await asyncio.sleep(began_s + second + 1 - time.monotonic())
            before_s, used_s = used_s, self._trained_s()
            speeds.append(used_s - before_s)
            self._node.sync()
            status = self._node.keeper.slo(self._server_id)
            if status and self._state != "unattainable":
                self._state = status.state
        return speeds

    def _trained_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._trainers.values())

    def _paused_s(self) -> float:
        return max(map(self._node.keeper.paused_s, self._trainers), default=0.0)
