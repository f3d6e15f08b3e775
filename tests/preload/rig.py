"""The watcher's real Registry in a thread, and real processes with the real library."""

import ast
import asyncio
import os
import select
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from slurm_colo.model import Options
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.registry import Registry

HERE = Path(__file__).parent
UUIDS = tuple(f"GPU-{d * 8}-{d * 4}-{d * 4}-{d * 4}-{d * 12}" for d in "12")


class Program(subprocess.Popen):
    def begin(self, line):
        self.stdin.write(f"{line}\n".encode())

    def waits(self, seconds=0.3):
        return not select.select([self.stdout], [], [], seconds)[0]

    def result(self):
        return ast.literal_eval(self.stdout.readline().decode())

    def __call__(self, line):
        self.begin(line)
        return self.result()


class Rig(ExitStack):
    def __init__(self, libraries, uuids=UUIDS):
        super().__init__()
        self.uuids = uuids
        self.path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "preload.sock"
        self.env = os.environ | {
            "LD_PRELOAD": str(libraries / "colo-preload.so"),
            "LD_LIBRARY_PATH": str(libraries),
            "COLO_PRELOAD_SOCKET": str(self.path),
        }
        self.jobs, self.tenants, self.signals, self.pipelines = {}, {}, [], {}
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever)
        thread.start()
        self.callback(self.loop.close)
        self.callback(thread.join)
        self.callback(self.loop.call_soon_threadsafe, self.loop.stop)
        self.callback(lambda: self.call(self.registry.close))
        self.start_watcher()

    def start_watcher(self):
        self.registry = Registry(
            self.path, self.jobs.get, lambda *news: self.signals.append(news), self.pipelines.get
        )
        self.call(self.registry.listen)
        self.call(self.registry.sync, list(self.tenants.values()))

    def call(self, function, *arguments):
        async def run():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def add_job(self, job_id, **options):
        self.tenants[job_id] = JobView(
            job_id=job_id,
            uid=os.getuid(),
            gpu_uuids=self.uuids,
            options=Options(**options),
            threads_pct=100,
            pids=frozenset(),
            gpu_pids=frozenset(),
        )
        self.call(self.registry.sync, list(self.tenants.values()))

    def program(self, job_id=1, **env):
        """It has called cuInit."""
        if job_id not in self.tenants:
            self.add_job(job_id)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = sys.executable, "-S", HERE / "program.py"
        program = Program(command, env=self.env | env, start_new_session=True, **pipes)
        self.enter_context(program)
        self.callback(program.kill)
        self.jobs[program.pid] = job_id
        assert program("cuda.cuInit(0)") == 0
        self.call(lambda: None)  # the Registry's thread answers first, and then notes the process
        return program
