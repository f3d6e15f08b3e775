"""What SLO control costs: the delay to a pause, the proxy's delay, the watcher's CPU and memory."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import psutil

from colo_bench.slo.live_sandbox import Job
from slurm_colo.admin.selftest.load import POST, offer, poisson, statistic
from slurm_colo.admin.selftest.rig import running_node
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Options, Role, Slo
from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox, wait_for
from slurm_colo.sandbox.traffic import free_ports
from slurm_colo.slo.auto.law import Auto
from slurm_colo.watcher.scrape import worker

_PROBE = "colo_bench.overhead_probe"
_SAMPLES = 1000
_GAP_S = 0.005  # so that each sample finds the other processes asleep, as a request would
_SERVING = Options(Role.INFER, slo=Slo(100, 99))
_GPUS, _TRAINERS_PER_GPU = 8, 3
_WATCH_S = 30


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    target: float | None = None  # to stay under


class _PlainGate(Auto):
    """Does the default law's work, but pauses for every request and never otherwise."""

    def wish(self, now_s: float) -> tuple[bool, float]:
        return bool(self.in_flight), super().wish(now_s)[1]


async def _gate() -> list[Figure]:
    quiet_ms, flooded_ms = await _pause_delays_ms(False), await _pause_delays_ms(True)
    return [
        Figure("request event to trainer stopped, median", statistic(quiet_ms, 50), "ms", 1),
        Figure("request event to trainer stopped, p99", statistic(quiet_ms, 99), "ms"),
        Figure("the same while another job floods, median", statistic(flooded_ms, 50), "ms", 1),
        Figure("the same while another job floods, p99", statistic(flooded_ms, 99), "ms"),
    ]


async def _pause_delays_ms(flooded: bool) -> list[float]:
    async with running_node(ControlSettings(), _PlainGate) as node:
        if flooded:
            flooder, _ = await node.start(_PROBE)
            node.add_job(_SERVING, flooder.pid, gpu="another")
            assert flooder.stdin
            os.write(flooder.stdin.fileno(), b"\n")
        probe, trainer_pid = await node.start(_PROBE, _SAMPLES, _GAP_S)
        node.add_job(Options(), int(trainer_pid))
        node.add_job(_SERVING, probe.pid)
        lines, _ = await asyncio.to_thread(probe.communicate, b"\n")
    return [float(line) for line in lines.split()]


async def _proxy() -> list[Figure]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with running_node(ControlSettings()) as node:
            direct_port = server.getsockname()[1]
            proxy, proxy_port = await node.start_proxy(direct_port)
            node.add_job(_SERVING, proxy.pid)

            async def added_ms(per_connection: int) -> float:
                direct, proxied = [
                    await asyncio.to_thread(_round_trip_ms, server, port, per_connection)
                    for port in (direct_port, proxy_port)
                ]
                return proxied - direct

            return [
                Figure("proxy adds, median", await added_ms(_SAMPLES), "ms", 1),
                Figure("proxy adds to a new connection, median", await added_ms(1), "ms"),
            ]


def _round_trip_ms(server: socket.socket, port: int, per_connection: int) -> float:
    """Plays both the client and a server that answers at once."""
    trips_ms = []
    for _ in range(_SAMPLES // per_connection):
        with ExitStack() as stack:
            ends: tuple[socket.socket, socket.socket] | None = None
            for _ in range(per_connection):
                time.sleep(_GAP_S)
                began_s = time.monotonic()
                ends = ends or (socket.create_connection(("127.0.0.1", port)), server.accept()[0])
                near, far = map(stack.enter_context, ends)
                near.sendall(POST)
                far.recv(4096)
                far.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
                near.recv(4096)
                trips_ms.append((time.monotonic() - began_s) * 1000)
    return statistic(trips_ms, 50)


def _watcher() -> list[Figure]:
    """Each GPU has three trainers and a server with an SLO, whose metrics are scraped."""
    with temporary_sandbox(pool_nodes=1, gpus=_GPUS) as sandbox:
        watcher = _restart_with_defaults(sandbox)  # first: a job keeps the interval it began with
        ports = list(islice(free_ports(), _GPUS))
        for port in ports:
            options = f"--colo=infer --colo-slo=p99:250ms --colo-metrics={port}"
            share = "--colo-mem=19G --colo-util=10 --mem=100"
            jobs = [Job(sandbox, f"{options} {share}", f"colo emulate serve --port {port}")]
            for _ in range(_TRAINERS_PER_GPU):
                train = "colo emulate train --util 10 --seconds 3600"
                jobs.append(Job(sandbox, f"--colo {share}", train))
            for job in jobs:
                job.wait_log("attached to MPS")

        async def serve_requests() -> None:
            loads = [offer(port, poisson(2, _WATCH_S, seed)) for seed, port in enumerate(ports)]
            await asyncio.gather(*loads)

        time.sleep(5)
        idle_pct = _cpu_pct(watcher, lambda: time.sleep(_WATCH_S))
        busy_pct = _cpu_pct(watcher, lambda: asyncio.run(serve_requests()))
        (scraper,) = _with_scraper(watcher)[1:]
        return [
            Figure("watcher, 8 GPUs and 32 jobs, servers idle", idle_pct, "% of a core", 2),
            Figure("watcher, pausing by scrapes on all 8 GPUs", busy_pct, "% of a core", 4),
            Figure("watcher, resident memory", watcher.memory_info().rss / 2**20, "MiB", 80),
            Figure("its scraping process", scraper.memory_info().rss / 2**20, "MiB"),
        ]


def _restart_with_defaults(sandbox: Sandbox) -> psutil.Process:
    """A sandbox's watcher reports and records several times as often as a site's."""
    config = sandbox.folder / "etc/colo.toml"
    config.write_text(re.sub(r"(?m)^(report_s|interval_s) =.*", "", config.read_text()))
    find = partial(supervisor.running, sandbox.folder, "watcher-n1")
    wait_for(find, "the watcher").terminate()
    wait_for(lambda: not find(), "the watcher to end")
    sandbox.up()
    return wait_for(find, "the watcher")


def _with_scraper(watcher: psutil.Process) -> list[psutil.Process]:
    return [watcher, *(each for each in watcher.children() if worker.__name__ in each.cmdline())]


def _cpu_pct(watcher: psutil.Process, wait: Callable[[], None]) -> float:
    processes = _with_scraper(watcher)
    for process in processes:
        process.cpu_percent()
    wait()
    return sum(process.cpu_percent() for process in processes)


PARTS: dict[str, Callable[[], list[Figure]]] = {
    "gate": lambda: asyncio.run(_gate()),
    "proxy": lambda: asyncio.run(_proxy()),
    "watcher": _watcher,
}
