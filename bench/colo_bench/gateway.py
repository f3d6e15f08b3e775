"""What `colo serve`'s gateway costs, beside nginx. Each runs in a process of its own.

`python -m colo_bench.gateway server PORT` and `... gateway SERVER_PORT PORT` are those processes.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web

from slurm_colo.cli.common import raise_file_limit
from slurm_colo.sandbox import debian
from slurm_colo.sandbox.lifecycle import wait_for
from slurm_colo.sandbox.traffic import free_port
from slurm_colo.serve.backends import Backend, Backends
from slurm_colo.serve.gateway import Gateway

_KEY = "bench"
_REQUESTS, _TOKENS, _STREAMS = 5000, 3000, 2000
_NGINX = """\
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log;
events {{ worker_connections 10000; }}
http {{
    access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream replica {{ server 127.0.0.1:{server}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass http://replica; proxy_http_version 1.1; proxy_buffering off;
            proxy_set_header Connection "";
        }}
    }}
}}
"""


class Costs(NamedTuple):
    latency_ms: float  # a request's median, one at a time
    request_cpu_ms: float
    token_cpu_ms: float
    requests_per_cpu_s: float  # with 32 at a time
    streams_mib: float  # resident, with `_STREAMS` open


def measure() -> Iterator[tuple[str, Costs]]:
    raise_file_limit()
    server, port, me = free_port(), free_port(), [sys.executable, "-m", __name__]
    nginx = debian.unpack("nginx", ["nginx"]) / "usr/sbin/nginx"
    with tempfile.TemporaryDirectory() as folder, _running([*me, "server"], server) as upstream:
        yield "none", asyncio.run(_costs(server, upstream))._replace(streams_mib=0)
        with _running([*me, "gateway", str(server)], port) as process:
            yield "colo serve", asyncio.run(_costs(port, process))
        conf = Path(folder, "nginx.conf")
        conf.write_text(_NGINX.format(folder=folder, server=server, port=port))
        with _running([str(nginx), "-e", f"{folder}/log", "-c", str(conf)], port, False) as process:
            yield "nginx", asyncio.run(_costs(port, process))


@contextmanager
def _running(argv: list[str], port: int, tell: bool = True) -> Iterator[psutil.Process]:
    with ExitStack() as stack:
        child = stack.enter_context(subprocess.Popen([*argv, *[str(port)] * tell]))
        stack.callback(child.terminate)
        process = psutil.Process(child.pid)
        wait_for(lambda: any(c.laddr.port == port for c in process.net_connections()), argv[0])
        yield process


async def _costs(port: int, process: psutil.Process) -> Costs:
    def cpu_s() -> float:
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9

    async def ask(count: int) -> list[float]:
        took_s = []
        for _ in range(count):
            began_s = time.perf_counter()
            async with client.post("/", data=bytes(300), raise_for_status=True) as answer:
                await answer.read()
            took_s.append(time.perf_counter() - began_s)
        return took_s

    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {_KEY}"},
        connector=aiohttp.TCPConnector(limit=0),
    ) as client:
        marks_s = [cpu_s()]
        latency_s = statistics.median(await ask(_REQUESTS))
        marks_s.append(cpu_s())
        await (await client.get(f"/stream?tokens={_TOKENS}&gap_s=0.002")).read()
        marks_s.append(cpu_s())
        await asyncio.gather(*(ask(_REQUESTS // 32) for _ in range(32)))
        marks_s.append(cpu_s())
        path = "/stream?tokens=1000&gap_s=1"
        streams = [await client.get(path, raise_for_status=True) for _ in range(_STREAMS)]
        await asyncio.gather(*(each.content.readline() for each in streams))
        size_mib = process.memory_info().rss / 2**20
    one_s, tokens_s, many_s = (after - before for before, after in pairwise(marks_s))
    return Costs(
        1000 * latency_s,
        1000 * one_s / _REQUESTS,
        1000 * tokens_s / _TOKENS,
        _REQUESTS / many_s,
        size_mib,
    )


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    if request.path != "/stream":
        return web.Response(body=await request.read())
    await (stream := web.StreamResponse()).prepare(request)
    for _ in range(int(request.query["tokens"])):
        await stream.write(b'data: {"choices": [{"delta": {"content": "word"}}]}\n\n')
        await asyncio.sleep(float(request.query["gap_s"]))
    return stream


async def _main(role: str, *ports: str) -> None:
    if role == "server":
        runner = web.ServerRunner(web.Server(_answer, handler_cancellation=True, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(ports[0]), backlog=4096).start()
        await asyncio.Event().wait()
    backends = Backends(1, 1)
    backends.by_job["1"] = Backend(f"http://127.0.0.1:{ports[0]}")
    async with Gateway(backends, _KEY, 2 * _STREAMS).listening("127.0.0.1", int(ports[1])):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
