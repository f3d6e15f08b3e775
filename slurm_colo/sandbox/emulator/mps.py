"""What the emulated MPS control daemon decides: its one server, its clients, its commands."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from slurm_colo.sandbox.emulator import wire

_LIMIT = re.compile(r"([0-9]{1,12})([GM])B?", re.IGNORECASE)
# The server only has to be a process with the right name and uid, which ends with its daemon.
_SERVER_SCRIPT = "printf nvidia-cuda-mps >/proc/self/comm; read _"
_SERVER_COMMANDS = {
    *("get_client_list", "get_server_status", "terminate_client"),
    *("get_active_thread_percentage", "set_active_thread_percentage"),
}
_TERMINATION_S = 0.02  # field reports give 17-34 ms


def parse_percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (percent := float(text)) <= 100:
            return percent
    raise wire.EmulatorError(f"Invalid thread percentage {text!r}; give one above 0, up to 100")


def _parse_limit_mib(text: str) -> int:
    if not (match := _LIMIT.fullmatch(text)):
        raise wire.EmulatorError(f"Invalid memory limit {text!r}; give a whole number and G or M")
    return int(match[1]) * (1024 if match[2] in "Gg" else 1)


def _parse_limits_mib(text: str, uuids: list[str]) -> dict[str | None, int]:
    """Read CUDA_MPS_PINNED_DEVICE_MEM_LIMIT, such as 0=1G,GPU-1234=512MB."""
    entries = (entry.partition("=") for entry in text.split(",") if entry)
    return {wire.find_gpu(name, uuids): _parse_limit_mib(size) for name, _, size in entries}


class Log:
    def __init__(self, folder: Path, echo: bool) -> None:
        self._folder, self._echo = folder, echo
        try:
            for name in "control", "server":
                (folder / f"{name}.log").touch()
        except OSError:
            warning = f"Failed writing log files to directory [{folder}]"
            print(f"Warning: {warning}. No logs will be available.", file=sys.stderr, flush=True)

    def write(self, name: str, text: str) -> None:
        line = f"[{time.strftime('%F %T')} {name.title()} {os.getpid()}] {text}"
        if self._echo:
            print(line, flush=True)
        with contextlib.suppress(OSError), (self._folder / f"{name}.log").open("a") as file:
            print(line, file=file)


class _Server:
    def __init__(
        self, uid: int, uuids: list[str], threads_pct: float, limits_mib: dict[str | None, int]
    ) -> None:
        self.uid, self.threads_pct, self.limits_mib = uid, threads_pct, dict(limits_mib)
        self.clients: list[tuple[int, str]] = []  # pid and GPU
        self.process = subprocess.Popen(
            ["nvidia-cuda-mps-server", "-c", _SERVER_SCRIPT],
            executable="/bin/sh",
            stdin=subprocess.PIPE,
            user=None if uid == os.geteuid() else uid,
        )
        self.pid = self.process.pid
        self.node = wire.connect_to_node()
        self.node.ask(op="start_server", pid=self.pid, uuids=uuids)


class Daemon:
    """Called from one thread per connection."""

    def __init__(self, uuids: list[str], threads_pct: float, multiuser: bool, log: Log) -> None:
        self._uuids, self._threads_pct, self._multiuser = uuids, threads_pct, multiuser
        self._limits_mib = _parse_limits_mib(
            os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), uuids
        )
        self.log = log
        self._server: _Server | None = None
        self.quitting = False
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def attach(
        self,
        pid: int,
        uid: int,
        has_left: Callable[[], bool],
        devices: str | None,
        threads: str | None,
        limits: str,
        ordinal: int = 0,
    ) -> Iterator[wire.Message]:
        """Admit a client with these CUDA variables, once no other user's clients remain."""
        if len(visible := wire.visible_gpus(devices, self._uuids)) <= ordinal:
            raise wire.EmulatorError(
                f"CUDA error 100: CUDA_VISIBLE_DEVICES={devices!r} names no GPU of the MPS daemon, "
                "which numbers its own from 0; use a UUID"
            )
        uuid = visible[ordinal]
        wanted_pct = parse_percent(threads or "100")
        wanted_mib = _parse_limits_mib(limits, visible).get(uuid)
        with self._changed:
            self.log.write("control", f"NEW CLIENT {pid} from user {uid}")
            while (server := self._server_for(uid)) is None:
                self._changed.wait(0.5)
                if has_left():
                    raise ConnectionResetError
            server.clients.append((pid, uuid))
        bounds_mib = [mib for mib in (wanted_mib, server.limits_mib.get(uuid)) if mib is not None]
        try:
            yield {
                "uuid": uuid,
                "server_pid": server.pid,
                "threads_pct": min(wanted_pct, server.threads_pct),
                "limit_mib": min(bounds_mib, default=None),
            }
        finally:
            with self._changed:
                self._drop(server, (pid, uuid))

    def command(self, words: list[str]) -> list[str]:
        with self._changed:
            try:
                return self._daemon_command(words)
            except wire.EmulatorError:
                return []  # neither a reply nor the exit status tells of a bad argument

    def drain(self, timeout_s: float | None) -> None:
        """Take no more clients, and wait for the present ones."""
        with self._changed:
            self.quitting = True
            self._changed.wait_for(lambda: not (self._server and self._server.clients), timeout_s)

    def stop(self) -> None:
        with self._changed:
            self.quitting = True
            self._stop_server()
            self.log.write("control", "Exit with status 0")

    def _daemon_command(self, words: list[str]) -> list[str]:
        old = "driver-535" in wire.faults(wire.node_socket())
        match words:
            case ["get_server_list"]:
                return [str(self._server.pid)] if self._server else []
            case ["ps"]:
                return _client_table(self._server) if self._server else ["Server not found"]
            case ["get_default_active_thread_percentage"]:
                return [str(self._threads_pct)]
            case ["set_default_active_thread_percentage", percent]:
                with contextlib.suppress(wire.EmulatorError):
                    self._threads_pct = parse_percent(percent)
                return [str(self._threads_pct)]
            case ["get_default_device_pinned_mem_limit", device]:
                mib = self._limits_mib.get(wire.find_gpu(device, self._uuids) or "")
                return [] if mib is None else [f"{mib}M" if mib % 1024 else f"{mib // 1024}G"]
            case ["set_default_device_pinned_mem_limit", device, size]:
                self._limits_mib[wire.find_gpu(device, self._uuids)] = _parse_limit_mib(size)
                return []
            case ["start_server", "-uid", uid] if uid.isdecimal():
                self._server_for(int(uid))
                return []
            case ["get_server_status", *_] if old:
                pass
            case [name, *arguments] if name in _SERVER_COMMANDS:
                pid = int(arguments[0]) if arguments and arguments[0].isdecimal() else 0
                if self._server and self._server.pid == pid:
                    return self._server_command(self._server, [name, *arguments[1:]])
                missing = f"Server {pid} not found"
                return [missing, f"{missing}!", "1"] if name == "terminate_client" else [missing]
        return [f'Unknown command "{"".join(words[:1])}"']

    def _server_command(self, server: _Server, words: list[str]) -> list[str]:
        match words:
            case ["get_client_list"]:
                return [str(pid) for pid, _ in server.clients]
            case ["get_server_status"]:
                return [server.node.ask(op="server_status", server_pid=server.pid)["status"]]
            case ["get_active_thread_percentage"]:
                return [str(server.threads_pct)]
            case ["set_active_thread_percentage", percent]:
                server.threads_pct = parse_percent(percent)
                return [str(server.threads_pct)]
            case ["terminate_client", pid]:
                if not (doomed := [client for client in server.clients if str(client[0]) == pid]):
                    return ["Invalid process PID!"]
                time.sleep(_TERMINATION_S)
                server.node.ask(op="terminate", server_pid=server.pid, pid=int(pid))
                for client in doomed:
                    self._drop(server, client)
                return ["0"]
        return []

    def _drop(self, server: _Server, client: tuple[int, str]) -> None:
        if client in server.clients:
            server.clients.remove(client)
            self.log.write("server", f"Client {client[0]} disconnected")
            self._changed.notify_all()

    def _server_for(self, uid: int) -> _Server | None:
        """None while another user's clients hold the server."""
        if self.quitting:
            raise wire.EmulatorError("CUDA error 805: the MPS daemon is quitting; try again")
        if os.geteuid() not in (0, uid):
            raise wire.EmulatorError("CUDA error 805: the MPS daemon is another user's; start one")
        owner = os.geteuid() if self._multiuser else uid
        if self._server and self._server.uid != owner:
            if self._server.clients:
                return None
            self._stop_server()
        if self._server is None:
            if "no-server" in wire.faults(wire.node_socket()):
                self.log.write("server", "Failed to start (emulated fault)")
                raise wire.EmulatorError("CUDA error 805: the MPS server cannot start")
            self._server = _Server(owner, self._uuids, self._threads_pct, self._limits_mib)
            self.log.write("control", f"NEW SERVER {self._server.pid}: Ready")
            threading.Thread(target=self._outlive, args=[self._server]).start()
        return self._server

    def _outlive(self, server: _Server) -> None:
        """A server that someone kills takes its clients along."""
        server.process.wait()
        with self._changed:
            if self._server is server:
                self._stop_server()

    def _stop_server(self) -> None:
        if server := self._server:
            self._server = None
            server.node.close()
            server.process.communicate()
            self.log.write("control", f"Server {server.pid} exited")
            self._changed.notify_all()


def _client_table(server: _Server) -> list[str]:
    rows = ["PID ID SERVER DEVICE NAMESPACE COMMAND"]
    namespace = Path("/proc/self/ns/pid").stat().st_ino
    for number, (pid, uuid) in enumerate(server.clients):
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
            rows.append(f"{pid} {number} {server.pid} {uuid[:17]} {namespace} {command}")
    return rows
