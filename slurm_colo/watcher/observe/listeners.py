"""The TCP ports on which a job's processes listen."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_LOOPBACK_OF = {
    "0.0.0.0": "127.0.0.1",
    "127.0.0.1": "127.0.0.1",
    "::ffff:127.0.0.1": "127.0.0.1",
    "::": "::1",
    "::1": "::1",
}


class Listener(NamedTuple):
    ip: str
    port: int
    pid: int
    fd_link: Path
    socket: Path  # as in socket:[inode]

    @property
    def loopback(self) -> str | None:
        """The only address at which the watcher ever calls it."""
        return _LOOPBACK_OF.get(self.ip)

    def belongs_to(self, pids: Collection[int]) -> bool:
        try:
            return self.pid in pids and self.fd_link.readlink() == self.socket
        except OSError:
            return False


def listeners(pids: Collection[int]) -> list[Listener]:
    """This reads the kernel's whole table of sockets, so call it seldom and in a thread."""
    found = []
    for pid in sorted(pids):
        with suppress(psutil.Error, OSError):
            for held in psutil.Process(pid).net_connections("tcp"):
                if held.status == psutil.CONN_LISTEN and held.laddr:
                    link = Path(f"/proc/{pid}/fd/{held.fd}")
                    found.append(Listener(*held.laddr, pid, link, link.readlink()))
    return found
