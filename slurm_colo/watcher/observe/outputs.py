"""Whether a job's process has died for lack of GPU memory, by what the job printed.

NVML keeps no trace of a failed allocation. So the files to which the job writes are searched for
the libraries' words, but only from just before a process left the GPU. A program that printed them
and worked on has recovered.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob

_WORDS = b"|".join(
    [
        rb"(?i:\b(cu(da|blas|dnn|fft|solver|sparse)|nccl).{0,60}out[ _]of[ _]memory)",
        rb"cudaErrorMemoryAllocation|\bCU[A-Z]+_[A-Z_]{0,40}ALLOC(ATION)?_FAILED",
        rb"(torch|cupy)[\w.]{0,20}\.OutOfMemoryError|would exceed allowed memory",
        rb"RESOURCE_EXHAUSTED: (Out of memory|Failed to allocate)|OOM when allocating",  # XLA
        rb"Free memory on device.{0,60} on startup is less than",  # vLLM
        rb"No available memory for the cache blocks",
    ]
)
OUT_OF_MEMORY = re.compile(_WORDS)
_UNCAUGHT = re.compile(rb"(?m)^(\S{1,20} )?[\w.]{1,80}Error: .*")
# From the words to the process's end. After a traceback, exit handlers may upload logs for long.
_DYING_S, _DYING_AFTER_TRACEBACK_S = 3.0, 60.0
_MOST_BYTES = 1 << 20
_MOST_FILES = 32


class Outputs:
    """Of one job. Its methods block, since a file system may."""

    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self._sizes: dict[str, deque[tuple[float, int]]] = {}  # by path: when it had which size
        self._links: dict[str, set[Path]] = {}  # by path: the descriptors that lead to it
        self._examined: set[tuple[int, bool]] = set()
        self._on_gpu: dict[int, tuple[float, float]] = {}  # by pid: last seen off it, first on it
        self._script: joblog.Script | None = None
        self._looked_s = self._survived_s = 0.0

    def look(self, pids: Set[int], gpu_pids: Set[int], now_s: float, *, search: bool) -> bool:
        """Call it at each sample. True if a process has just left the GPU with those words."""
        if self._script is None and (script := joblog.Script.of(self._job)):
            self._script = script
            self._sizes |= {path: deque([(0.0, size)]) for path, size in script.sizes.items()}
        present = {(pid, pid in gpu_pids) for pid in pids}  # it may have redirected since its start
        self._find_files(pid for pid, _ in present - self._examined)
        self._examined = present
        found = False
        if gone := [self._on_gpu.pop(pid) for pid in self._on_gpu.keys() - gpu_pids]:
            off_s, on_s = min(gone)
            # One that was seen only once may have been dying already.
            worked_s = off_s if on_s == self._looked_s else on_s
            self._survived_s = max(self._survived_s, worked_s, self._looked_s - _DYING_S)
            found = search and self._search(max(off_s, self._looked_s - _DYING_AFTER_TRACEBACK_S))
        self._on_gpu = dict.fromkeys(gpu_pids, (self._looked_s, now_s)) | self._on_gpu
        self._note_sizes(now_s)
        self._looked_s = now_s
        if found:
            self._survived_s = now_s
        return found

    def last_look(self, now_s: float) -> bool:
        """At the script's end. It also finds a process that was too brief to be seen."""
        unseen = not self._on_gpu
        return self.look(set(), set(), now_s, search=True) or (
            unseen and self._search(self._survived_s)
        )

    def _search(self, traceback_s: float) -> bool:
        for path in self._sizes:
            recent, early = (self._size_at(path, at_s) for at_s in (self._survived_s, traceback_s))
            if OUT_OF_MEMORY.search(joblog.read(self._job, path, recent, _MOST_BYTES)):
                return True
            if early < recent:
                errors = _UNCAUGHT.finditer(joblog.read(self._job, path, early, _MOST_BYTES))
                # An error that the program outlived is followed by its later work, or by another.
                if (last := deque(errors, 1)) and OUT_OF_MEMORY.search(last[0][0]):
                    return True
        return False

    def _size_at(self, path: str, at_s: float) -> int:
        sizes = self._sizes[path]
        return next((size for when_s, size in reversed(sizes) if when_s <= at_s), sizes[0][1])

    def _find_files(self, pids: Iterable[int]) -> None:
        for link in (Path(f"/proc/{pid}/fd/{fd}") for pid in pids for fd in (1, 2)):
            with suppress(OSError):
                found, path = link.stat(), os.readlink(link)  # noqa: PTH115
                if path in self._sizes or (
                    stat.S_ISREG(found.st_mode) and len(self._sizes) < _MOST_FILES
                ):
                    self._sizes.setdefault(path, deque([(0.0, found.st_size)]))
                    self._links.setdefault(path, set()).add(link)

    def _note_sizes(self, now_s: float) -> None:
        for path, sizes in list(self._sizes.items()):
            if (size := self._size(path)) is not None:
                if size < sizes[-1][1]:  # it was emptied
                    sizes.clear()
                if not sizes or size != sizes[-1][1]:
                    sizes.append((now_s, size))
            elif len(self._sizes) >= _MOST_FILES and not (
                self._script and path in self._script.sizes
            ):
                del self._sizes[path], self._links[path]  # room for the files of later programs
            while len(sizes) > 2 and sizes[2][0] < now_s - _DYING_AFTER_TRACEBACK_S:
                first_is_needed = sizes[1][0] > self._survived_s
                del sizes[1 if first_is_needed else 0]

    def _size(self, path: str) -> int | None:
        """Through a process's descriptor, since root may be unable to follow the path."""
        for link in list(links := self._links.get(path, set())):
            with suppress(OSError):
                if os.readlink(link) == path:  # noqa: PTH115
                    return link.stat().st_size
            links.remove(link)
        return None
