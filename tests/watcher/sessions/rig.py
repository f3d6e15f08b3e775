"""A real SloKeeper around real processes, with a watcher that only takes notes."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Options, Role, Slo
from slurm_colo.slo import Controller, Decision
from slurm_colo.watcher.apply.hold.holder import HeldTime
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.manager import Sessions

COLO = [sys.executable, "-m", "slurm_colo"]


def until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.01)
    return value


def stopped(process):
    """Takes a process or a pid."""
    return psutil.Process(getattr(process, "pid", process)).status() == psutil.STATUS_STOPPED


def family(pid):
    with suppress(psutil.Error):
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return set()


class Scripted(Controller):
    """Keeps the real books, but decides what a test tells it to."""

    paused = False
    threads_pct = None

    def decide(self, now_s):
        super().decide(now_s)
        return Decision(self.paused, self.threads_pct, now_s + 1)


class Rig:
    """The keeper runs in a thread. A job is a process with its descendants."""

    def __init__(self, **settings):
        self.settings = ControlSettings(**settings)
        self.stack = ExitStack()
        self.path = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) / "job.sock"
        self.env = os.environ | {"COLO_SOCKET": str(self.path)}
        self.jobs = {}
        self.summaries, self.threads, self.time_held = {}, {}, defaultdict(HeldTime)
        self.alive_when_ended = {}
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        self.start_keeper()

    def start_keeper(self):
        self.keeper = Sessions(self.settings, self, self.path)
        asyncio.run_coroutine_threadsafe(self.keeper.__aenter__(), self.loop).result()

    def stop_keeper(self):
        keeper, self.keeper = self.keeper, None
        asyncio.run_coroutine_threadsafe(keeper.__aexit__(), self.loop).result()

    def close(self):
        if self.keeper:
            self.stop_keeper()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
        self.stack.close()

    def call(self, function, *args):
        async def run():
            return function(*args)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def spawn(self, *argv, **popen):
        process = self.stack.enter_context(subprocess.Popen(argv, env=self.env, **popen))
        self.stack.callback(self._kill, process)
        return process

    def add(self, job_id, pid, slo=None, gpu="GPU-0", uid=None, **options):
        if slo:
            options |= {"role": Role.INFER, "slo": Slo.parse(slo)}
        self.jobs[job_id] = pid, os.getuid() if uid is None else uid, gpu, Options(**options)
        self.sync()

    def trainer(self, job_id=2, **options):
        process = self.spawn("sleep", "600")
        self.add(job_id, process.pid, **options)
        return process

    def sync(self):
        tenants = []
        for job_id, (pid, uid, gpu, options) in self.jobs.items():
            pids = frozenset({pid} if pid == os.getpid() else family(pid))
            gpu_pids = frozenset(pid for pid in pids if family(pid) == {pid}) - {os.getpid()}
            tenants.append(
                JobView(
                    job_id=job_id,
                    uid=uid,
                    gpu_uuids=tuple(gpu.split()),
                    options=options,
                    threads_pct=100,
                    pids=pids,
                    gpu_pids=gpu_pids,
                    server=str(uid),
                    time_held=self.time_held[job_id],
                )
            )
        self.call(self.keeper.sync, tenants)

    def sync_until(self, condition):
        return until(lambda: self.sync() or condition())

    def slo(self, job_id=1):
        return self.call(self.keeper.slo, job_id)

    def job_of(self, pid):
        for job_id, (root, *_) in self.jobs.items():
            if pid == root or (root != os.getpid() and pid in family(root)):
                return job_id
        return None

    def set_threads(self, job_id, threads_pct):
        self.threads[job_id] = threads_pct

    def set_summary(self, job_id, text):
        self.summaries[job_id] = text

    async def end_clients(self, job_id, pids):
        self.alive_when_ended[job_id] = family(self.jobs[job_id][0]) & (pids or set())
        return True

    async def extend_time_limit(self, job_id, minutes):
        self.time_held[job_id].credited_min += minutes
        return True

    @staticmethod
    def _kill(process):
        for pid in family(process.pid) if process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, 9)
