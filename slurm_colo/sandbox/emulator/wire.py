"""How the emulator's processes find and talk to each other: JSON lines over Unix sockets.

Every run of the MPS tool imports this, so it keeps to a few standard modules.
"""

import json
import os
import select
import socket
import struct
from pathlib import Path
from typing import Any

Message = dict[str, Any]


class EmulatorError(Exception):
    """The emulated driver refused or failed. The message is for the person who ran the job."""


def node_socket() -> Path:
    folder, node = os.environ.get("COLO_EMULATOR"), os.environ.get("SLURMD_NODENAME")
    if not folder or not node:
        raise EmulatorError(
            "emulated GPUs exist only inside a sandbox job; run `colo sandbox up DIR`, "
            "source DIR/env.sh, and submit this command with sbatch --gpus=1"
        )
    return Path(folder, f"{node}.sock").absolute()


def mps_directory(kind: str) -> Path:
    """The PIPE or LOG directory. NVIDIA's defaults are avoided: a real daemon may live there."""
    named = os.environ.get(f"CUDA_MPS_{kind}_DIRECTORY")
    return Path(named).absolute() if named else node_socket().with_suffix(".mps")


def faults(socket_path: Path) -> list[str]:
    """The faults that a test has switched on for the node at this socket."""
    try:
        return socket_path.with_suffix(".faults").read_text("utf-8-sig", "replace").split()
    except FileNotFoundError:
        return []


def listen(path: Path, mode: int = 0o666) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(mode)
    listener.listen(128)
    return listener


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Channel:
    """A blocking connection. A peer that has gone raises ConnectionError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = b""

    @classmethod
    def connect(cls, path: Path) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def send(self, **message: Any) -> None:
        self.socket.sendall(encode(message))

    def ready(self, timeout_s: float) -> bool:
        return b"\n" in self._buffer or bool(select.select([self.socket], [], [], timeout_s)[0])

    def receive(self) -> Message:
        while b"\n" not in self._buffer:
            if not (data := self.socket.recv(65536)):
                raise ConnectionResetError("the other end closed the connection")
            self._buffer += data
        line, self._buffer = self._buffer.split(b"\n", 1)
        message: Message = json.loads(line)
        if "error" in message:
            raise EmulatorError(message["error"])
        return message

    def ask(self, **message: Any) -> Message:
        self.send(**message)
        return self.receive()

    def close(self) -> None:
        self.socket.close()


def connect_to_node() -> Channel:
    path = node_socket()
    try:
        return Channel.connect(path)
    except OSError as error:
        raise EmulatorError(
            f"no emulated GPU answers at {path} ({error}); start the sandbox with `colo sandbox up`"
        ) from error


def find_gpu(name: str, uuids: list[str]) -> str | None:
    """The GPU that an index, a UUID or a UUID's unique prefix names."""
    name = name.strip()
    found = [
        uuid
        for index, uuid in enumerate(uuids)
        if name == str(index) or (name.startswith("GPU-") and uuid.startswith(name))
    ]
    return found[0] if len(found) == 1 else None


def visible_gpus(selection: str | None, uuids: list[str]) -> list[str]:
    """Apply CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at the first entry that is no GPU."""
    if selection is None:
        return uuids
    visible = []
    for name in selection.split(","):
        if (uuid := find_gpu(name, uuids)) is None:
            break
        visible.append(uuid)
    return visible


def without_mps(selection: str | None, uuids: list[str], ordinal: int = 0) -> Message:
    """What a process gets that no MPS daemon admits."""
    if not (visible := visible_gpus(selection, uuids)[ordinal:]):
        raise EmulatorError(
            f"CUDA error 100: CUDA_VISIBLE_DEVICES={selection!r} names no GPU of this node; "
            "ask Slurm for one with --gpus=1"
        )
    return {"uuid": visible[0], "server_pid": None, "threads_pct": 100, "limit_mib": None}
