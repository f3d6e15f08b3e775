"""A job's line to its node's watcher.

Each packet is one message of ASCII words. Either side skips a message that it does not know, as a
job's copy of this package may be older or newer than the node's. T is time.monotonic().

    source PORT         requests will be reported; PORT takes them, or is 0
    start ID T          a request arrived
    token ID T          its first token went out
    end ID T            it was answered
    fail ID T           it ended in an error, or its client left
    drop ID             it is not to be counted
    endless ID          it may be a subscription, which stays open while the server does nothing
    itl MS...           milliseconds between tokens
    step                asks for `beside`, now and on each change
    idle UUID           a trainer leaves this GPU idle
    busy SECONDS        it needs the GPU again, after so long
    supervise PCT 0|1   the command of `colo exec` has PCT% of the threads, and can restart or
                        not; asks for `threads`, now and on each change
    ending              that command is ending, so don't pause it for the next seconds
    end-clients PID...  the caller's pid, then those whose MPS contexts to end, or none for the
                        whole job's; answered by `ended`

    beside 0|1          whether a job with an SLO is on this GPU
    threads [PCT]       the thread percentage advised, if any
    ended 0|1           whether those processes can now be killed safely
"""

from __future__ import annotations

import os
import socket
import time

SOCKET_VARIABLE = "COLO_SOCKET"
MAX_MESSAGE_BYTES = 512
_RETRY_S = 0.5


class Link:
    """Never blocks or raises: what can't be sent at once is dropped. Safe in threads."""

    def __init__(self) -> None:
        self.greeting = ""  # said first on each connection, so that a restarted watcher hears it
        self._socket: socket.socket | None = None
        self._retry_at_s = 0.0

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def send(self, message: str) -> bool:
        for _ in range(2):  # the first may only find that the watcher was restarted
            if not (connection := self._connect()):
                break
            try:
                connection.send(message.encode(), socket.MSG_NOSIGNAL)
                return True
            except OSError:
                # Hanging up makes the watcher forget our open requests, whose ends may be lost.
                self.close()
        return False

    def receive(self) -> list[str] | None:
        """The words of the next message, if one has come."""
        if connection := self._connect():
            try:
                if packet := connection.recv(MAX_MESSAGE_BYTES):
                    return packet.decode(errors="replace").split()
            except BlockingIOError:
                return None
            except OSError:
                pass
            self.close()
        return None

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def _connect(self) -> socket.socket | None:
        if self._socket or time.monotonic() < self._retry_at_s:
            return self._socket
        self._retry_at_s = time.monotonic() + _RETRY_S
        if not (path := os.environ.get(SOCKET_VARIABLE)):
            return None
        connection = None
        try:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.setblocking(False)
            connection.connect(path)
            if self.greeting:
                connection.send(self.greeting.encode(), socket.MSG_NOSIGNAL)
            self._socket = connection
        except OSError:
            if connection:
                connection.close()
        return self._socket
