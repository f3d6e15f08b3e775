"""One MPS control daemon, driven through nvidia-cuda-mps-control.

The tool has no exit-code contract and drops commands from simultaneous callers, so calls are
serialized, have deadlines, and are judged by what they print.
"""

import os
import pwd
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from slurm_colo.model import ColoError, printable

MAX_DIRECTORY_BYTES = 87  # the daemon's limit, as it puts sockets there
_CALL_S = 4.0
_READY_S = 5.0
_TRIES = 5


class MpsDaemon:
    """Serves one uid on some GPUs, and runs as that uid. Every method blocks."""

    def __init__(self, program: str, directory: Path, gpu_uuids: str, uid: int) -> None:
        """`gpu_uuids` is a list as in CUDA_VISIBLE_DEVICES."""
        self._program = program
        self._directory = directory
        self._gpu_uuids = gpu_uuids
        self._uid = uid
        self._lock = threading.Lock()

    def client_environment(self, threads_pct: int, limit_mib: int | None) -> dict[str, str]:
        limits = (f"{index}={limit_mib}MB" for index in range(self._gpu_uuids.count(",") + 1))
        limit = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(limits)} if limit_mib else {}
        return {**self._address(), "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(threads_pct), **limit}

    def answers(self) -> bool:
        try:
            return float(self._call("get_default_active_thread_percentage")) > 0
        except (ColoError, ValueError):
            return False

    def start(self) -> None:
        """Start the daemon unless it runs already. Its own thread ceiling stays at 100."""
        if len(os.fsencode(self._directory)) > MAX_DIRECTORY_BYTES:
            raise ColoError(f"{self._directory} is too long for a socket; shorten run_dir")
        if self._directory.exists() and self.answers():
            return
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)  # a new daemon reclaims old files
            os.chown(self._directory, self._uid, -1)
        except OSError as error:
            raise ColoError(f"cannot make {self._directory}: {error.strerror}") from error
        output = self._call("", "-d")
        deadline = time.monotonic() + _READY_S
        while not self.answers():
            if time.monotonic() > deadline:
                raise ColoError(output or f"its daemon did not answer within {_READY_S:g} s")
            time.sleep(0.1)

    def problem(self) -> str | None:
        failed = "the MPS daemon has crashed or hangs"
        try:
            if not self.answers():
                return failed
            if any("FAULT" in self._call(f"get_server_status {pid}") for pid in self._servers()):
                return (
                    "the MPS server is in FAULT, as after one of its clients crashed or was killed"
                )
        except ColoError:  # between two calls
            return failed
        return None

    def clients(self) -> set[int]:
        return {
            pid for server in self._servers() for pid in self._pids(f"get_client_list {server}")
        }

    def end_clients(self, pids: Collection[int]) -> bool:
        """End these processes' CUDA contexts, after which killing them harms no neighbour."""
        return all(
            self._call(f"terminate_client {server} {pid}") == "0"
            for server in self._servers()
            for pid in self._pids(f"get_client_list {server}")
            if pid in pids
        )

    def stop(self) -> None:
        """Ask the daemon to quit, kill it if it will not, and delete its directory."""
        with suppress(ColoError):
            self._call("quit")
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._is_mine(process):
                    process.kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _is_mine(self, process: psutil.Process) -> bool:
        # The pid file is the user's to rewrite. Clients lack the log variable.
        return process.uids().real == self._uid and process.environ().get(
            "CUDA_MPS_LOG_DIRECTORY"
        ) == str(self._directory)

    def _address(self) -> dict[str, str]:
        return {
            "CUDA_VISIBLE_DEVICES": self._gpu_uuids,
            "CUDA_MPS_PIPE_DIRECTORY": str(self._directory),
        }

    def _servers(self) -> list[int]:
        return self._pids("get_server_list")

    def _pids(self, command: str) -> list[int]:
        return [int(word) for word in self._call(command).split() if word.isdecimal()]

    def _call(self, command: str, *flags: str) -> str:
        for _ in range(_TRIES):
            text = self._call_once(command, *flags)
            if not text.startswith("Cannot send command"):  # the user may be calling it too
                break
            time.sleep(0.1)
        if text.startswith(("Cannot send command", "Cannot find MPS")):
            raise ColoError(text)
        return text

    def _call_once(self, command: str, *flags: str) -> str:
        env = {
            **self._address(),
            "CUDA_MPS_LOG_DIRECTORY": str(self._directory),
            "PATH": os.environ.get("PATH", os.defpath),
        }
        # Output goes to a file: the daemon would hold a pipe open for as long as it lives.
        with self._lock, tempfile.TemporaryFile() as output:
            try:
                done = subprocess.run(
                    [self._program, *flags],
                    input=f"{command}\n".encode(),
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd="/",
                    timeout=_CALL_S,
                    start_new_session=True,
                    **as_user(self._uid),
                )
            except subprocess.TimeoutExpired as error:
                raise ColoError(f"{self._program} hangs") from error
            except OSError as error:
                raise ColoError(f"cannot run {self._program}: {error.strerror}") from error
            output.seek(0)
            text = printable(" ".join(output.read(4096).decode(errors="replace").split()))
        if done.returncode and flags:
            raise ColoError(text or f"{self._program} exited with status {done.returncode}")
        return text


def as_user(uid: int) -> dict[str, Any]:
    """Arguments that make subprocess run a command as this user, with the user's own groups."""
    if uid == os.geteuid():
        return {}
    try:
        account = pwd.getpwuid(uid)
    except KeyError as error:
        raise ColoError(f"uid {uid} has no account on this node") from error
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    return {"user": uid, "group": account.pw_gid, "extra_groups": groups}
