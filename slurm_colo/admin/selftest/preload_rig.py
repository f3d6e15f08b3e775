"""The watcher's real side of the preload, around the selftest's own CUDA processes."""

import asyncio
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.model import ColoError, Options, Role, Slo
from slurm_colo.watcher.apply.hold.gate import Gate
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.registry import Registry

JOB, OTHER = 1, 2
SERVER = Options(Role.INFER, slo=Slo(1000, 99))
_Result = TypeVar("_Result")


def preloading(lab: Lab, socket: Path, **variables: object) -> list[str]:
    """What to put before a command."""
    if not lab.setting.preload:
        raise NotRunError(lab.setting.no_preload)
    variables |= {"LD_PRELOAD": lab.setting.preload, "COLO_PRELOAD_SOCKET": socket}
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


@contextmanager
def held(gate: Gate, most_s: float = math.inf) -> Iterator[None]:
    """Closes it and keeps it so, as the watcher's patrol does. Left alone, it opens by itself."""
    done, until_s = threading.Event(), time.monotonic() + most_s

    def renew() -> None:
        while not done.wait(0.1) and time.monotonic() < until_s:
            gate.check()

    gate.engage()
    thread = threading.Thread(target=renew)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class PreloadRig:
    """It lasts as long as the Lab. The checks block, so the Registry has a thread of its own."""

    def __init__(self, lab: Lab) -> None:
        self.signals: list[tuple[float, bool | None]] = []  # when a server said that it was busy
        if not lab.setting.preload:
            raise NotRunError(lab.setting.no_preload)
        self._lab = lab
        self._socket = Path(lab.enter_context(tempfile.TemporaryDirectory()), "preload.sock")
        self._tenants: dict[int, JobView] = {}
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

    def add_job(self, job_id: int, options: Options | None = None) -> None:
        self._tenants[job_id] = JobView(
            job_id=job_id,
            uid=os.geteuid(),
            gpu_uuids=(self._lab.setting.device.uuid,),
            options=options or Options(),
            threads_pct=100,
            pids=frozenset(),
            gpu_pids=frozenset(),
        )
        self.call(lambda: self.registry.sync([*self._tenants.values()]))

    def drop_job(self, job_id: int) -> None:
        del self._tenants[job_id]
        self.call(lambda: self.registry.sync([*self._tenants.values()]))

    def prefix(self, job_id: int, options: Options | None = None, **variables: object) -> list[str]:
        """What to put before the command of the next process, which is then that job's."""
        self.add_job(job_id, options)
        self._starting = job_id
        return preloading(self._lab, self._socket, **variables)

    def client(self, job_id: int, options: Options | None = None, **variables: object) -> Client:
        prefix = self.prefix(job_id, options, **variables)
        return self.governed(job_id, self._lab.any_client(prefix))

    def governed(self, job_id: int, client: Client) -> Client:
        """That job's process, which must have launched a kernel through the preload."""
        if not self.governs(job_id, client):
            raise ColoError("a kernel did not pass through the preload; leave watcher.preload off")
        return client

    def governs(self, job_id: int, client: Client) -> bool:
        return self.call(lambda: self.registry.governs(job_id, {client.pid}))

    def work_s(self, job_id: int) -> float:
        """Launched since the last call."""
        return self.call(lambda: self.registry.take_work(job_id)).alone_s

    def _note(self, job_id: int, busy: bool | None) -> None:
        self.signals.append((time.monotonic(), busy))
