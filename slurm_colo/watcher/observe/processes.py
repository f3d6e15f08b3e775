"""Which job a process belongs to, by the kernel's word.

A process is a job's if it descends from one of the job's slurmstepd processes, or sits in the same
job cgroup as one that does. Cgroup paths are learned from those descendants, since they vary with
Slurm's version and build. Under proctrack/linuxproc only descent is known.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

_JOB_CGROUP = re.compile(r"^(.*?)/step_[^/]+(?:/|$)", re.MULTILINE)
_SHELL = re.compile(r"(\w{0,4}sh\d*|busybox)( \(deleted\))?")


def job_cgroups(listing: str) -> set[str]:
    """Of the lines of /proc/PID/cgroup that are in a Slurm step, the part that names the job."""
    return set(_JOB_CGROUP.findall(listing))


def _cgroups(pid: int | str) -> set[str]:
    return job_cgroups(Path(f"/proc/{pid}/cgroup").read_text(errors="replace"))


def _stat(stat_file: Path) -> list[bytes]:
    """The fields after the process's name."""
    return stat_file.read_bytes().rpartition(b") ")[2].split()


def _start_ticks(stat_file: Path) -> int:
    """When the process began. 0 if it is gone."""
    with suppress(OSError, IndexError):
        return int(_stat(stat_file)[19])
    return 0


def _list_steps(folder: Path) -> list[Path]:
    """Path.glob takes several times as long, and this runs for every job at every sample."""
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if name.startswith("step-")]  # noqa: PTH208
    return []


def _written(file: Path) -> bool:
    with suppress(OSError):
        return file.stat().st_size > 0
    return False


def stop_is_noticed(pid: int) -> bool:
    """Whether a shell would take its stop for Ctrl-Z: on a terminal, or under `set -m`."""
    with suppress(OSError, IndexError):
        _, parent, group, session, terminal = _stat(Path(f"/proc/{pid}/stat"))[:5]
        _, _, its_group, its_session = _stat(Path(f"/proc/{int(parent)}/stat"))[:4]
        controlled = session == its_session and group != its_group
        program = Path(f"/proc/{int(parent)}/exe")
        return terminal != b"0" or (controlled and bool(_SHELL.fullmatch(program.readlink().name)))
    return False


def shm_identity(pid: int | str) -> str | None:
    """Which /dev/shm the process sees."""
    with suppress(OSError):
        found = Path(f"/proc/{pid}/root/dev/shm").stat()
        return f"{found.st_dev} {found.st_ino}"
    return None


class _Seen(NamedTuple):
    raw_id: int | None
    step_pid: int | None  # of the slurmstepd that it descended from when first seen
    start_ticks: int


class Processes:
    def __init__(self) -> None:
        self._steps: dict[psutil.Process, int] = {}  # equal only if the start times are too
        self._io_files: dict[psutil.Process, BinaryIO] = {}
        self._step_files: set[Path] = set()
        self._cgroups: dict[str, int] = {}
        self._own_cgroups = _cgroups("self")  # a sandbox may itself run inside a job
        self._seen: dict[int, _Seen] = {}  # by pid

    def scan(self, folders: Mapping[int, Path]) -> dict[int, set[int]]:
        """Each job's pids. Only new processes are examined, so check one before harming it."""
        pids = set(psutil.pids())
        # A step that we hear of late may own processes that we took for nobody's.
        since = self._find_steps(folders)
        self._seen = {
            pid: seen
            for pid, seen in self._seen.items()
            if pid in pids and (seen.raw_id is not None or seen.start_ticks < since)
        }
        for pid in sorted(pids - self._seen.keys()):
            self._seen[pid] = _Seen(*self._trace(pid), _start_ticks(Path(f"/proc/{pid}/stat")))
        by_job: dict[int, set[int]] = defaultdict(set)
        for pid, (raw_id, _, _) in self._seen.items():
            if raw_id is not None and raw_id in folders:
                by_job[raw_id].add(pid)
        return by_job

    def of_step(self, raw_id: int, step_pid: int, *, with_unknown: bool) -> set[int]:
        """As of the last scan. A process that lost its parent very young has no known step."""
        steps = (step_pid, None) if with_unknown else (step_pid,)
        return {pid for pid, s in self._seen.items() if s.raw_id == raw_id and s.step_pid in steps}

    def step_reads(self) -> dict[int, int]:
        """For each job, how often its oldest slurmstepd has read from a file or a socket."""
        reads: dict[int, int] = {}
        for step, raw_id in self._steps.items():
            if raw_id not in reads:
                with suppress(OSError):
                    reads[raw_id] = int(os.pread(self._io_file(step).fileno(), 256, 0).split()[5])
        return reads

    def _io_file(self, step: psutil.Process) -> BinaryIO:
        """Kept open, as it is read at every sample."""
        if step not in self._io_files:
            self._io_files[step] = Path(f"/proc/{step.pid}/io").open("rb", 0)  # noqa: SIM115
        return self._io_files[step]

    def step_files(self, raw_id: int) -> list[str]:
        """The names under which the plugin announced the job's steps."""
        return [f"step-{step.pid}" for step, job in self._steps.items() if job == raw_id]

    def announce_again(self, raw_id: int, folder: Path) -> None:
        """Write the files by which the plugin announced the job's steps, for the next watcher."""
        for step in [step for step, job in self._steps.items() if job == raw_id]:
            with suppress(OSError):
                identity = Path(f"/proc/{step.pid}/stat").read_bytes()
                if step.is_running():
                    (folder / f"step-{step.pid}").write_bytes(identity)

    def job_of(self, pid: int) -> int | None:
        return self._trace(pid)[0]

    def _trace(self, pid: int) -> tuple[int | None, int | None]:
        """Its job, and its slurmstepd's pid."""
        with suppress(psutil.Error, OSError, ValueError, OverflowError):  # NVML can give wild pids
            process: psutil.Process | None = psutil.Process(pid)
            if process in self._steps:
                return None, None  # stopping slurmstepd would hang scancel
            cgroups = _cgroups(pid) - self._own_cgroups
            while process and (process := process.parent()):
                if (raw_id := self._steps.get(process)) is not None:
                    self._cgroups |= dict.fromkeys(cgroups - self._cgroups.keys(), raw_id)
                    return raw_id, process.pid
            return next(
                (self._cgroups[path] for path in cgroups if path in self._cgroups), None
            ), None
        return None, None

    def _find_steps(self, folders: Mapping[int, Path]) -> float:
        """Take in the steps that the plugin announced. Returns when the first new one began."""
        self._cgroups = {path: job for path, job in self._cgroups.items() if job in folders}
        files = {file: job for job, folder in folders.items() for file in _list_steps(folder)}
        files = {f: job for f, job in files.items() if f in self._step_files or _written(f)}
        new = files.keys() - self._step_files
        if new or len(files) != len(self._step_files):
            self._steps = {
                step: job
                for step, job in self._steps.items()
                if job in folders and step.is_running()
            }
            for step in self._io_files.keys() - self._steps.keys():
                self._io_files.pop(step).close()
        self._step_files = set(files)
        earliest = math.inf
        for file in sorted(new, key=_start_ticks):
            with suppress(psutil.Error):
                step = psutil.Process(int(file.name.removeprefix("step-")))
                if (ticks := _start_ticks(file)) == _start_ticks(Path(f"/proc/{step.pid}/stat")):
                    self._steps[step] = files[file]
                    earliest = min(earliest, ticks)
        return earliest
