"""One MPS control daemon, driven through nvidia-cuda-mps-control.

The daemon serves one caller at a time. Another usually gets silence and exit status 0, which is
also how an empty list looks. So each call ends with a query that always has an answer.
"""

import os
import pwd
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from slurm_colo.model import ColoError, printable

MAX_DIRECTORY_BYTES = 87  # the daemon's limit, as it puts sockets there
MAX_LOG_BYTES = 1 << 20
_CALL_S = 4.0
_BUSY_S = 3.0
_READY_S = 5.0
_LISTED_S = 2.0  # in which a daemon may not yet list a server that it starts
_LAST_QUERY = "get_default_active_thread_percentage"
_PERCENTAGE = re.compile(r"[0-9]+\.[0-9]+")


class MpsError(ColoError):
    pass


class AbsentError(MpsError):
    """No daemon listens. Only then do new clients go on without MPS."""


class BusyError(MpsError):
    """Another caller holds the daemon's one session. Its clients are unharmed."""


class HungError(MpsError):
    """A call did not return, as when the daemon is frozen or waits to quit."""


class ServerError(MpsError):
    """The daemon answers, but its server fails every client."""


class MpsDaemon:
    """Serves one uid on some GPUs, and runs as that uid. Methods block, and raise MpsError."""

    def __init__(self, program: str, directory: Path, gpu_uuids: str, uid: int) -> None:
        """`gpu_uuids` is a list as in CUDA_VISIBLE_DEVICES."""
        self.gpu_uuids = gpu_uuids
        self.servers: list[int] = []  # their pids, when last asked
        self.on_reply: Callable[[str], None] = lambda _: None  # for the selftest's report
        self._program = program
        self._directory = directory
        self._uid = uid
        self._lock = threading.Lock()

    def client_environment(self, threads_pct: int, limit_mib: int | None) -> dict[str, str]:
        limits = (f"{index}={limit_mib}MB" for index in range(self.gpu_uuids.count(",") + 1))
        limit = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(limits)} if limit_mib else {}
        return {**self._address(), "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(threads_pct), **limit}

    def answers(self) -> bool:
        with suppress(MpsError):
            self._ask()
            return True
        return False

    def start(self) -> None:
        """Start the daemon and its server, unless they run. Its thread ceiling stays at 100."""
        with suppress(AbsentError):
            if self._directory.exists():
                return self._need_server()
        self.launch()
        try:
            return self._need_server()
        except ServerError:
            self.stop()  # it would give every client CUDA error 805
            raise

    def launch(self) -> None:
        """Start the daemon alone."""
        if len(os.fsencode(self._directory)) > MAX_DIRECTORY_BYTES:
            raise MpsError(f"{self._directory} is too long for a socket; shorten run_dir")
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)  # a new daemon reclaims old files
            os.chown(self._directory, self._uid, -1)
        except OSError as error:
            raise MpsError(f"cannot make {self._directory}: {error.strerror}") from error
        status, lines = self._run([self._program, "-d"], own_scope="COLO_MPS_SCOPE" in os.environ)
        deadline_s = time.monotonic() + _READY_S
        while status or not self.answers():
            if status or time.monotonic() > deadline_s:
                raise MpsError(" ".join(lines) or "its daemon does not answer")
            time.sleep(0.1)

    def problem(self) -> MpsError | None:
        """Why a new client would not get MPS. Driver 535 cannot say that a server is in FAULT."""
        try:
            states = self._states()
            if not (self.servers and str(self.servers[0]) in states):
                self._need_server()
                states = self._states()
        except MpsError as error:
            return error
        if "FAULT" in "".join(states):
            return ServerError(
                "the MPS server is in FAULT, as after one of its clients crashed or was killed"
            )
        return None

    def clients(self) -> dict[int, int]:
        """Each client's pid, and its server's."""
        return {
            pid: server
            for server in self._pids("get_server_list")
            for pid in self._pids(f"get_client_list {server}")
        }

    def end_clients(self, pids: Collection[int]) -> bool:
        """End these processes' CUDA contexts, after which killing them harms no neighbour."""
        replies = [
            self._ask(f"terminate_client {server} {pid}")
            for pid, server in self.clients().items()
            if pid in pids
        ]
        return all(reply == ["0"] for reply in replies)

    def hang_up_on(self, pids: Iterable[int]) -> bool:
        """End those of these processes that are the control tool, calling this daemon."""
        found = False
        for pid in pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.name().startswith("nvidia-cuda-mps") and self._names_me(process, "PIPE"):
                    process.terminate()
                    found = True
        return found

    def trim_logs(self) -> None:
        """Every call adds to control.log, which usually lies in memory."""
        for log in self._directory / "control.log", self._directory / "server.log":
            with suppress(OSError, MpsError):
                if log.lstat().st_size > MAX_LOG_BYTES:
                    self._run(["truncate", "-c", "-s", "0", str(log)])

    def stop(self) -> None:
        """Ask the daemon to quit, kill it if it will not, and delete its directory."""
        with suppress(MpsError):
            self._run([self._program], "quit\n")
        # The pid file is the user's to rewrite, and driver 535 has none. Clients lack LOG.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._names_me(process, "LOG"):
                    process.kill()
        self.servers = []
        shutil.rmtree(self._directory, ignore_errors=True)

    def _states(self) -> list[str]:
        """The servers that run, then the states of those that we know of."""
        return self._ask("get_server_list", *(f"get_server_status {pid}" for pid in self.servers))

    def _need_server(self) -> None:
        """A daemon starts its server only for a client, too late to tell that job that it can't."""
        self.servers = self._pids("get_server_list")
        if self.servers:
            return
        deadline_s = time.monotonic() + _READY_S
        self.servers = self._pids(f"start_server -uid {self._uid}", "get_server_list")
        while True:
            if self.servers:
                ready = f"NEW SERVER {self.servers[0]}: Ready"
                if ready in "".join(self._log("control")) or time.monotonic() > deadline_s:
                    return
            else:
                last = self._log("server")[-1:]
                said = [line.partition("] ")[2] for line in last if "ail" in line]
                if said or time.monotonic() > deadline_s - _READY_S + _LISTED_S:
                    break
            time.sleep(0.1)
            self.servers = self._pids("get_server_list")
        raise ServerError(
            f"the MPS server cannot start{''.join(f' ({line})' for line in said)}; check that "
            "nvidia-cuda-mps-server is installed and matches the driver"
        )

    def _log(self, name: str) -> list[str]:
        """Its end. The folder is the user's, so it is read as the user."""
        return self._run(["tail", "-c", "8192", str(self._directory / f"{name}.log")])[1]

    def _names_me(self, process: psutil.Process, kind: str) -> bool:
        return process.uids().real == self._uid and process.environ().get(
            f"CUDA_MPS_{kind}_DIRECTORY"
        ) == str(self._directory)

    def _address(self) -> dict[str, str]:
        return {
            "CUDA_VISIBLE_DEVICES": self.gpu_uuids,
            "CUDA_MPS_PIPE_DIRECTORY": str(self._directory),
        }

    def _pids(self, *commands: str) -> list[int]:
        return [int(line) for line in self._ask(*commands) if line.isdecimal()]

    def _ask(self, *commands: str) -> list[str]:
        deadline_s = time.monotonic() + _BUSY_S
        while True:
            _, lines = self._run([self._program], "\n".join([*commands, _LAST_QUERY, ""]))
            if lines and _PERCENTAGE.fullmatch(lines[-1]):
                return lines[:-1]
            if "Cannot find MPS" in "".join(lines):
                raise AbsentError("the MPS daemon has crashed or hangs")
            if time.monotonic() > deadline_s:
                raise BusyError("the MPS daemon is kept busy by another caller")
            time.sleep(0.1)

    def _run(
        self, command: list[str], text: str = "", *, own_scope: bool = False
    ) -> tuple[int, list[str]]:
        """The exit status and output of a command, run as the user."""
        beside = f"{Path(self._program).parent}:" if self._program.startswith("/") else ""
        env = {
            **self._address(),
            "CUDA_MPS_LOG_DIRECTORY": str(self._directory),
            # The daemon finds its server on PATH, and the server finds libcuda by itself.
            "PATH": f"{os.environ.get('PATH', os.defpath)}:{beside}/usr/sbin",
            **{name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
        }
        user = as_user(self._uid)
        if own_scope:  # so that the daemon does not live in the watcher's unit
            scope = ["systemd-run", "--scope", "--quiet", "--collect"]
            scope += [f"--description=slurm-colo MPS daemon of uid {self._uid}"]
            if user:
                scope += ["setpriv", f"--reuid={self._uid}", f"--regid={user['group']}"]
                scope += ["--init-groups"]
            command, user = [*scope, *command], {}
        # Output goes to a file: the daemon would hold a pipe open for as long as it lives.
        with self._lock, tempfile.TemporaryFile() as output:
            try:
                done = subprocess.run(
                    command,
                    input=text.encode(),
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd="/",
                    timeout=_CALL_S,
                    start_new_session=True,
                    **user,
                )
            except subprocess.TimeoutExpired as error:
                raise HungError("the MPS daemon has crashed or hangs") from error
            except OSError as error:
                raise MpsError(f"cannot run {command[0]}: {error.strerror}") from error
            output.seek(0)
            lines = output.read(16384).decode(errors="replace").splitlines()
        self.on_reply(f"{Path(command[0]).name} {command[1:]} {text!r}: {done.returncode} {lines}")
        return done.returncode, [printable(line.strip()) for line in lines if line.strip()]


def as_user(uid: int) -> dict[str, Any]:
    """Arguments that make subprocess run a command as this user, with the user's own groups."""
    if uid == os.geteuid():
        return {}
    try:
        account = pwd.getpwuid(uid)
    except KeyError as error:
        raise MpsError(f"uid {uid} has no account on this node") from error
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    return {"user": uid, "group": account.pw_gid, "extra_groups": groups}
