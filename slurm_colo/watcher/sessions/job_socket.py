"""The socket on which jobs talk to the watcher. client/_link.py lists the messages.

Anybody on the node can connect, so the kernel says who is calling, and each job has a budget.
"""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from slurm_colo.client._link import MAX_MESSAGE_BYTES
from slurm_colo.daemon.rate_limit import RateLimit
from slurm_colo.model import ColoError

MAX_PEERS = 128
_MESSAGES_PER_S, _MESSAGES_AT_ONCE = 5000, 64
_CALLS_PER_S, _CALLS_AT_ONCE = 50, MAX_PEERS
_REST_S = 0.01
_CREDENTIALS = struct.Struct("iII")


class Peer:
    """One connection from a job."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.connection = connection
        self.pid = pid

    def send(self, message: str) -> None:
        with suppress(OSError):  # it has left, or does not read
            self.connection.send(message.encode(), socket.MSG_NOSIGNAL)


class Listener(Protocol):
    def heard(self, peer: Peer, words: list[bytes]) -> None: ...

    def left(self, peer: Peer) -> None: ...

    def caught_up(self) -> None:
        """A run of messages has been heard."""


class Inbox:
    """One job's connections. Past its budget they are left unread for a moment."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._peers: set[Peer] = set()
        self._budget = RateLimit(_MESSAGES_PER_S, _MESSAGES_AT_ONCE)

    def admit(self, connection: socket.socket, pid: int) -> None:
        if len(self._peers) >= MAX_PEERS:
            connection.close()
            return
        peer = Peer(connection, pid)
        self._peers.add(peer)
        self._listen(peer)

    def close(self) -> None:
        for peer in list(self._peers):
            self._drop(peer)

    def _listen(self, peer: Peer) -> None:
        if peer in self._peers:
            self._loop.add_reader(peer.connection, self._read, peer)

    def _read(self, peer: Peer) -> None:
        for heard in range(_MESSAGES_AT_ONCE):
            if not self._budget.take(time.monotonic()):
                self._loop.remove_reader(peer.connection)
                self._loop.call_later(_REST_S * len(self._peers), self._listen, peer)
                if not heard:
                    return
                break
            try:
                packet = peer.connection.recv(MAX_MESSAGE_BYTES)
            except BlockingIOError:
                break
            except OSError:
                packet = b""
            if not packet:
                self._drop(peer)
                self._listener.left(peer)
                break
            self._listener.heard(peer, packet.split())
        self._listener.caught_up()

    def _drop(self, peer: Peer) -> None:
        self._peers.remove(peer)
        self._loop.remove_reader(peer.connection)
        peer.connection.close()


class JobSocket:
    """Hands each caller to the inbox that `inbox_of(pid, uid)` names, or hangs up."""

    def __init__(self, path: Path, inbox_of: Callable[[int, int], Inbox | None]) -> None:
        self._path = path
        self._inbox_of = inbox_of
        self._loop = asyncio.get_running_loop()
        self._budgets: dict[int, RateLimit] = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        try:
            path.unlink(missing_ok=True)
            self._socket.bind(str(path))
            path.chmod(0o666)
        except OSError as error:
            self._socket.close()
            raise ColoError(
                f"cannot make the socket {path} ({error}); set watcher.run_dir to a short, "
                "writable path"
            ) from error
        self._socket.listen(socket.SOMAXCONN)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()
        self._path.unlink(missing_ok=True)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:  # out of descriptors, most likely: don't spin
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_REST_S * 10, self._listen)
            return
        connection.setblocking(False)
        caller = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(caller)
        budget = self._budgets.setdefault(uid, RateLimit(_CALLS_PER_S, _CALLS_AT_ONCE))
        if budget.take(time.monotonic()) and (inbox := self._inbox_of(pid, uid)):
            inbox.admit(connection, pid)
        else:
            connection.close()
