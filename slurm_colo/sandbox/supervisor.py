"""The parent of a sandbox's processes: `python -m slurm_colo.sandbox.supervisor DIR`.

It adopts every orphan below it, slurmstepd and MPS daemons included, so on SIGTERM it can end them
all and nothing else. On SIGHUP it starts again the daemons that have ended.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from slurm_colo.atomic import write_whole

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 3.0
_SOCKET_S = 60.0


class Daemon(Struct):
    name: str
    argv: list[str]
    env: dict[str, str]
    socket: str | None = None  # it is ready once this exists; those after it wait for that


def daemons_file(root: Path) -> Path:
    return root / "etc/daemons.json"


def read_daemons(root: Path) -> list[Daemon]:
    return msgspec.json.decode(daemons_file(root).read_bytes(), type=list[Daemon])


def pid_file(root: Path, name: str) -> Path:
    return root / f"run/{name}.pid"


def note_pid(root: Path, name: str, pid: int) -> None:
    """Whole, since `up` takes a pid file that names no process for a daemon that has died."""
    write_whole(pid_file(root, name), f"{pid}\n".encode(), 0o644)


def running(root: Path, name: str) -> psutil.Process | None:
    """The process in a pid file, unless it has ended or a younger one has taken its pid."""
    file = pid_file(root, name)
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(file.read_text()))
        if process.create_time() < file.stat().st_mtime + 1 and alive(process):
            return process
    return None


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def end(processes: list[psutil.Process], grace_s: float = _GRACE_S) -> bool:
    """Whether they all ended."""
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for process in processes:
            for number in numbers:
                with suppress(psutil.Error):
                    process.send_signal(number)
        deadline = time.monotonic() + grace_s
        while (processes := list(filter(alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.02)
    return not processes


def _default_signals() -> None:
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _start(root: Path, daemon: Daemon) -> None:
    if daemon.socket:
        Path(daemon.socket).unlink(missing_ok=True)
    kept = {name: os.environ[name] for name in ("HOME", "PYTHONPATH", "TZ") if name in os.environ}
    # Not posix_spawn, which in conda's Python cannot start a session.
    with (root / f"log/{daemon.name}.log").open("ab") as log:
        child = subprocess.Popen(
            daemon.argv,
            env=kept | {name: value for name, value in daemon.env.items() if value},
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_default_signals,
        )
    note_pid(root, daemon.name, child.pid)
    deadline = time.monotonic() + _SOCKET_S
    while daemon.socket and not Path(daemon.socket).exists():
        if time.monotonic() > deadline or not running(root, daemon.name):
            break
        time.sleep(0.02)


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(root: Path) -> None:
    awaited = {signal.SIGCHLD, signal.SIGHUP, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    received: int = signal.SIGHUP
    try:
        while received != signal.SIGTERM:
            _reap()
            for daemon in read_daemons(root) if received == signal.SIGHUP else []:
                if not running(root, daemon.name):
                    _start(root, daemon)
            received = signal.sigwait(awaited)
    finally:
        while descendants := psutil.Process().children(recursive=True):
            end(descendants)
            _reap()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
