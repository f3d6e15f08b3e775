"""The folders through which the prolog, the epilog, the SPANK plugin and the watcher meet.

Only root writes to them, and they outlive the watcher, so a new one carries on from them.

    RUN_DIR/NODE/jobs/ID/      made by the prolog; the epilog moves it to ended/ID.TIME
        gpus                   from the prolog: the job's GPU numbers, then the time
        step-PID, arguments    from the plugin: each slurmstepd, and the script's arguments
        task                   for the plugin: NAME=VALUE to set, >TEXT to print, and gpu N UUID
        task-without-mps, shm  the same for a task whose /dev/shm is not the one described
        hook                   for the plugin: the socket to call when a step ends
        exposed                for the plugin: the script's end must wait for a watcher
        script                 from the plugin: the script's pid, and its logs' sizes and paths
        turns                  the plugin's and the user's, on Slurm 22.05: never to be trusted
        summary                for the plugin: a line to print at the job's end
        record                 the watcher's own notes

Times are on the monotonic clock, which like these folders starts anew at a reboot.

The prolog imports this module for every GPU job, so it uses no third-party library.
"""

import os
import time
from pathlib import Path

from slurm_colo.atomic import write_whole


class NodeDir:
    def __init__(self, run_dir: str, node: str) -> None:
        self._root = Path(run_dir, node)
        self.jobs, self._ended = self._root / "jobs", self._root / "ended"
        self.mps = self._root / "mps"
        self.python = self._root / "python"  # a copy of slurm_colo.client, for jobs
        self.lock = self._root / "watcher.lock"
        self.hook_socket = self._root / "hook.sock"
        self.job_socket = self._root / "job.sock"
        self.preload_socket = self._root / "preload.sock"  # only where watcher.preload is on
        self.swaps = self._root / "swaps"  # an empty file, where memory is swapped

    def create(self) -> None:
        for folder in (self._root.parent, self._root, self.jobs, self._ended, self.mps):
            _make(folder)

    def intact(self) -> bool:
        paths = self.jobs, self._ended, self.mps, self.lock, self.hook_socket, self.job_socket
        return all(path.exists() for path in paths)

    def job(self, raw_id: int) -> Path:
        return self.jobs / str(raw_id)

    def begin(self, raw_id: int, gpus: str) -> None:
        self.create()
        self.end(raw_id)  # a run before a requeue, whose epilog never came
        draft = self.jobs / f".{raw_id}"
        _make(draft)
        try:
            write_whole(draft / "gpus", f"{gpus} {time.monotonic()}".encode())
        except OSError:
            draft.rmdir()
            raise
        draft.rename(self.job(raw_id))

    def restore(self, raw_id: int) -> None:
        _make(self.job(raw_id))

    def beginning(self, raw_id: int) -> tuple[list[str], float]:
        """The job's GPU numbers, and when it began."""
        gpus, began_s = (self.job(raw_id) / "gpus").read_text().split()
        return gpus.split(","), float(began_s)

    def end(self, raw_id: int) -> None:
        if self.job(raw_id).exists():
            self.job(raw_id).rename(self._ended / f"{raw_id}.{time.monotonic():.6f}")

    def running_ids(self) -> set[int]:
        return {int(path.name) for path in self.jobs.iterdir() if path.name.isdecimal()}

    def ended(self) -> list[tuple[int, float, Path]]:
        """The id, end time and folder of each job that the watcher has yet to file."""
        names = ((path.name.partition("."), path) for path in self._ended.iterdir())
        return sorted((int(name[0]), float(name[2]), path) for name, path in names)


def holds(folder: Path, names: list[str]) -> bool:
    """One listing, as this runs for every job at every sample."""
    try:
        return set(os.listdir(folder)).issuperset(names)  # noqa: PTH208
    except FileNotFoundError:
        return False


def _make(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
