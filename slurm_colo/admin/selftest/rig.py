"""The watcher's real SLO loop around a benchmark's own processes, without Slurm or a GPU."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from slurm_colo.client._link import SOCKET_VARIABLE
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import ColoError, Options
from slurm_colo.slo.controller import MakeLaw
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.manager import Sessions

Child = subprocess.Popen[bytes]

# Otherwise glibc hands PyTorch's tensors back after each batch, and page faults swamp the work.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 24)}


class Node:
    """A watcher's Host whose jobs are the processes that it started."""

    def __init__(
        self,
        settings: ControlSettings,
        law: MakeLaw | None,
        socket_path: Path,
        stack: ExitStack,
        preload_socket: Path | None = None,
    ) -> None:
        self.keeper = Sessions(settings, self, socket_path, law, preload_socket)
        self.socket_path = socket_path
        self._stack = stack
        self._tenants: list[JobView] = []

    async def start(self, module: str, *arguments: object) -> tuple[Child, str]:
        """Run a module until the node closes. Returns once it has printed its first line."""
        child = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-m", module, *map(str, arguments)],
            env=os.environ | _KEEP_MEMORY | {SOCKET_VARIABLE: str(self.socket_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        assert child.stdout
        line = (await asyncio.to_thread(child.stdout.readline)).decode()
        if not line or line.startswith("Traceback"):
            raise ColoError(f"{module} did not start; it said:\n{child.stdout.read().decode()}")
        return child, line

    async def start_proxy(self, to_port: int) -> tuple[Child, int]:
        child, line = await self.start("slurm_colo", "proxy", "--listen", 0, "--to", to_port)
        return child, int(re.findall(r":([0-9]+)", line)[0])

    def add_job(self, options: Options, *processes: int, gpu: str = "CPU", **more: Any) -> int:
        job_id, pids = len(self._tenants) + 1, frozenset(processes)
        self._tenants.append(
            JobView(
                job_id=job_id,
                uid=os.getuid(),
                gpu_uuids=(gpu,),
                options=options,
                threads_pct=100,
                pids=pids,
                gpu_pids=pids,
                **more,
            )
        )
        self.sync()
        return job_id

    def sync(self) -> None:
        self.keeper.sync(self._tenants)

    def job_of(self, pid: int) -> int | None:
        return next((tenant.job_id for tenant in self._tenants if pid in tenant.pids), None)

    def set_threads(self, job_id: int, threads_pct: int) -> None:
        """A CPU has no thread percentage."""

    def set_summary(self, job_id: int, text: str) -> None:
        """These jobs have no logs."""

    async def end_clients(self, job_id: int, pids: frozenset[int] | None) -> bool:
        return True

    async def extend_time_limit(self, job_id: int, minutes: int) -> bool:
        return False


@asynccontextmanager
async def running_node(
    settings: ControlSettings, law: MakeLaw | None = None, preload_socket: Path | None = None
) -> AsyncIterator[Node]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="colo-")))
        node = Node(settings, law, folder / "job.sock", stack, preload_socket)
        async with node.keeper:
            yield node
