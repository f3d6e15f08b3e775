"""The watcher's real side of the preload, around the selftest's own CUDA processes."""

import asyncio
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.model import ColoError, Options
from slurm_colo.watcher.sessions.registry import Registry
from slurm_colo.watcher.tenant import Tenant

_Result = TypeVar("_Result")


class PreloadRig:
    """It lasts as long as the Lab. The checks block, so the Registry has a thread of its own."""

    def __init__(self, lab: Lab) -> None:
        if not lab.setting.preload:
            raise NotRunError("no preload was given")
        self.signals: list[tuple[float, bool | None]] = []  # when a server said that it was busy
        self._lab = lab
        self._socket = Path(lab.enter_context(tempfile.TemporaryDirectory()), "preload.sock")
        self._tenants: dict[int, Tenant] = {}
        self._starting = 0  # the job whose process is about to call
        self.registry = Registry(self._socket, lambda _: self._starting, self._note)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        lab.callback(self._loop.close)
        lab.callback(thread.join)
        lab.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        lab.callback(self.call, self.registry.close)
        self.call(self.registry.listen)

    def call(self, function: Callable[[], _Result]) -> _Result:
        async def run() -> _Result:
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def client(self, job_id: int, options: Options | None = None, **variables: object) -> Client:
        """A process of that job, which has launched a kernel through the preload."""
        self._tenants[job_id] = Tenant(
            job_id=job_id,
            uid=os.geteuid(),
            gpu_uuids=(self._lab.setting.device.uuid,),
            options=options or Options(),
            threads_pct=100,
            pids=frozenset(),
            gpu_pids=frozenset(),
        )
        self._starting = job_id
        self.call(lambda: self.registry.sync([*self._tenants.values()]))
        variables |= {"LD_PRELOAD": self._lab.setting.preload, "COLO_PRELOAD_SOCKET": self._socket}
        client = self._lab.any_client(["env", *(f"{k}={v}" for k, v in variables.items())])
        if not self.call(lambda: self.registry.governs(job_id, {client.pid})):
            raise ColoError("a kernel did not pass through the preload; leave watcher.preload off")
        return client

    def work_s(self, job_id: int) -> float:
        """Launched since the last call."""
        return self.call(lambda: self.registry.take_work(job_id)).alone_s

    def _note(self, job_id: int, busy: bool | None) -> None:
        self.signals.append((time.monotonic(), busy))
