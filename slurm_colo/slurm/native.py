"""Slurm through pyslurm, where a matching one is installed.

pyslurm holds the GIL through every call, for as long as slurmctld takes, and libslurm ends the
process on some faults. A thread would shield the event loop from neither, so pyslurm lives in a
child process, and whatever it fails to answer is asked of Slurm's commands instead.

Only the dispatcher uses this. It lists the queue on every tick; a watcher asks once for each job,
which is not worth another root process on every node.
"""

import importlib.util
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Collection
from typing import Any

from slurm_colo.model import ColoError, printable
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.release import read_release

log = logging.getLogger(__name__)

_TIMEOUT_S = 15.0
_REST_S = 60.0  # after a failure, so that an absent slurmctld is not waited for twice on each tick


class _Child:
    def __init__(self) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            process = subprocess.Popen(
                [sys.executable, "-m", "slurm_colo.slurm.native_child", str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"SLURM_BITSTR_LEN": "0"},  # or long task lists end in "..."
            )
        self.end = weakref.finalize(self, _end, process)

    def ask(self, question: tuple[object, ...], timeout_s: float) -> Any:
        try:
            self._pipe.send(question)
            if not self._pipe.poll(timeout_s):
                raise ColoError(f"it did not answer in {timeout_s:g} s")
            answer, fault = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ColoError("its process ended") from error
        if fault:
            raise ColoError(printable(fault))
        return answer


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


class NativeCluster(Cluster):
    """Reads the queue and batch scripts through pyslurm.

    Nodes and updates stay with the commands, whose words change less between Slurm's releases.
    """

    def __init__(self, timeout_s: float = _TIMEOUT_S) -> None:
        """Raises ColoError unless pyslurm loads, and is for this Slurm's release."""
        super().__init__()
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._resting_until_s = 0.0
        self._child: _Child | None = _Child()
        self.version: str = self._child.ask(("version",), _TIMEOUT_S)
        slurm = run("squeue", "--version").strip()
        if read_release(self.version) != read_release(slurm):
            raise ColoError(f"it is version {self.version}, which is not for {slurm}")

    def jobs(self, partitions: Collection[str] = ()) -> list[Job]:
        jobs: list[Job] | None = self._ask("jobs")
        return super().jobs(partitions) if jobs is None else jobs

    def script(self, job: Job) -> str:
        return self._ask("script", job.raw_id) or super().script(job)

    def _ask(self, *question: object) -> Any:
        """None if pyslurm has no answer."""
        with self._lock:
            if time.monotonic() < self._resting_until_s:
                return None
            try:
                self._child = self._child or _Child()
                return self._child.ask(question, self._timeout_s)
            except (ColoError, OSError) as error:
                log.warning("pyslurm failed (%s); using Slurm's commands for %g s", error, _REST_S)
                if self._child:
                    self._child.end()
                self._child, self._resting_until_s = None, time.monotonic() + _REST_S
                return None


def connect() -> Cluster:
    """The better of the two implementations that works here. It blocks."""
    if not importlib.util.find_spec("pyslurm"):
        log.info("using Slurm's commands: pyslurm is not installed")
        return Cluster()
    try:
        cluster = NativeCluster()
    except ColoError as error:
        log.warning("using Slurm's commands, not pyslurm: %s", error)
        return Cluster()
    log.info("using pyslurm %s to read the queue", cluster.version)
    return cluster
