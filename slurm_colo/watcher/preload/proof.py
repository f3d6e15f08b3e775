"""Whether this node has proved that the preload works with its present driver and library."""

import asyncio
import logging
import math
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from slurm_colo.gpu.report import PROOF, SWAP_PROOF, Report, library_version
from slurm_colo.model import ColoError, printable

log = logging.getLogger(__name__)

_PROVER = sys.executable, "-I", "-m", "slurm_colo.admin.selftest.prove"
_LONGEST_S = 300.0
_FIRST_RETRY_S, _LAST_RETRY_S = 10.0, 3600.0
_UNTRIED = "it has not yet been tried with this driver and library, and will be once a GPU is idle"


def _signature(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_size, found.st_ctime_ns
    return None


@lru_cache(maxsize=4)
def _objection(
    library: Path, path: Path, driver: str | None, checks: tuple[str, ...], *_signatures: object
) -> str | None:
    try:
        version = library_version(library)
    except OSError:
        return f"{library} is missing; run `colo setup` on this node"
    with suppress(ColoError):
        if (report := Report.read(path)).is_of(driver, version):
            return (objection := report.objection(checks)) and f"{objection}; see {path}"
    return _UNTRIED


class Proof:
    def __init__(
        self,
        library: Path,
        path: Path,
        driver: Callable[[], str | None],
        prover: Sequence[str] = _PROVER,
        *,
        swaps: bool = False,
    ) -> None:
        """`path` is the report's. `swaps`: the node is to prove that too."""
        self._swaps = swaps
        self._library, self._path, self._driver, self._prover = library, path, driver, prover
        self._running: tuple[str, asyncio.subprocess.Process] | None = None  # and on which GPU
        self._fault = ""  # why the last try left no report
        self._tried: object = None
        self._retry_s, self._pause_s = -math.inf, _FIRST_RETRY_S

    def objection(self, checks: tuple[str, ...] = PROOF) -> str | None:
        """Why jobs do not get the preload now. It reads the files only if they have changed."""
        files = self._library, self._path
        found = _objection(*files, self._driver(), checks, *map(_signature, files))
        return self._fault if found == _UNTRIED and self._fault else found

    def swap_objection(self) -> str | None:
        return self.objection(SWAP_PROOF)

    async def attempt(self, idle_gpus: Callable[[], Sequence[str]]) -> None:
        """Runs the short checks if they are due, and one of these GPUs is free for them."""
        if (subject := (self._driver(), _signature(self._library))) != self._tried:
            self._tried, self._fault = subject, ""
            self._retry_s, self._pause_s = -math.inf, _FIRST_RETRY_S
        checks = SWAP_PROOF if self._swaps else PROOF
        due = subject[1] and time.monotonic() >= self._retry_s and self.objection(checks)
        if not (due and (idle := idle_gpus())):
            return
        gpu = idle[-1]  # jobs take the first ones first
        process = await asyncio.create_subprocess_exec(
            *self._prover,
            *(gpu, self._library, self._path),
            *["swap"] * self._swaps,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self._running = gpu, process
        try:
            self.give_way(idle_gpus())
            said = (await asyncio.wait_for(process.communicate(), _LONGEST_S))[1]
        except TimeoutError:
            said = b"they did not end"
        finally:
            interrupted = self._running is None
            self.give_way(())
        if not self.objection(checks):
            log.info("the preload works with driver %s, and new jobs get it", subject[0])
        elif not interrupted:
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            self._fault = last and f"its checks could not run ({printable(last)[:200]})"
            self._retry_s = time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, _LAST_RETRY_S)

    def give_way(self, idle_gpus: Collection[str]) -> None:
        """Ends the checks unless their GPU is among these. Their own processes end with them."""
        if self._running and self._running[0] not in idle_gpus:
            (_, process), self._running = self._running, None
            with suppress(ProcessLookupError):
                process.kill()
