"""`colo proxy`: relays each connection byte for byte, and reports the requests that it sees."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple, cast

from slurm_colo.client._exchange import STALL_S
from slurm_colo.client._http import Observer
from slurm_colo.client._key import KEY_VARIABLE, KeyCheck
from slurm_colo.client._request import announce

_DRAIN_S = 25.0  # Slurm kills a job 30 s after SIGTERM, by default
_LINGER_S = 5.0
_ANNOUNCE_S = 2.0  # again and again, for a restarted watcher
_TERM_WAIT_S = 10.0
_RELAYED = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_FIRST = asyncio.FIRST_COMPLETED


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Side(asyncio.Protocol):
    """One of a relay's two sockets. Its end, and its being full, are passed to the other."""

    transport: asyncio.Transport

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.other: _Side | None = None
        self.finished = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def forward(self, data: bytes) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def eof_received(self) -> bool:
        self.finished = True
        if not self.other or self.other.finished:
            return False
        try:
            self.other.transport.write_eof()
        except OSError:
            return False
        return True  # half closed: the other direction goes on

    def connection_lost(self, exc: Exception | None) -> None:
        self.observer.close()
        if self.other:
            self.other.transport.close()

    def pause_writing(self) -> None:
        if self.other:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.transport.resume_reading()


class _ServerSide(_Side):
    def data_received(self, data: bytes) -> None:
        self.forward(data)
        self.observer.from_server(data)

    def eof_received(self) -> bool:
        self.observer.server_finished()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:  # a server that refuses an upload answers and hangs up while we still write
            with suppress(OSError):
                self.forward(os.read(self.transport.get_extra_info("socket").fileno(), 1 << 16))
        super().connection_lost(exc)


class _ClientSide(_Side):
    def __init__(
        self, observer: Observer, server: Address, clients: set["_ClientSide"], key: str | None
    ) -> None:
        super().__init__(observer)
        self._check = KeyCheck(key) if key else None
        self._server = server
        self._clients = clients
        self._connecting: asyncio.Task[None] | None = None
        self._stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self)
        # Before Python 3.11.4 a pause inside this call is forgotten.
        asyncio.get_running_loop().call_soon(self._hold_until_connected)

    def data_received(self, data: bytes) -> None:
        check = self._check
        if not self.other or (check and check.refused):
            return
        data = check.admit(data) if check else data
        self.observer.from_client(data)  # first, so that the pause gets a head start
        self.forward(data)
        if check and check.refused:
            if self.observer.busy:  # an earlier request's answer is still to come
                self.eof_received()
            else:
                self._refuse(_UNAUTHORIZED)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.discard(self)
        if self._connecting:
            self._connecting.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = asyncio.get_running_loop().call_later(STALL_S, self.observer.client_stalled)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def _hold_until_connected(self) -> None:
        self.transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        side = _ServerSide(self.observer)
        side.other = self
        try:
            await loop.create_connection(lambda: side, *self._server)
            self.other = side
        except OSError:
            why = f"nothing answers at {self._server}; wait for the server, or correct --to"
            self._refuse(_answer("502 Bad Gateway", why))
        self.transport.resume_reading()

    def _refuse(self, answer: bytes) -> None:
        """Stays open and reads on, since closing on an unread request would destroy the answer."""
        self.transport.write(answer)
        asyncio.get_running_loop().call_later(_LINGER_S, self.transport.close)


def _answer(status: str, why: str, more_headers: str = "") -> bytes:
    body = f"colo proxy: {why}\n"
    return (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nConnection: close\r\n{more_headers}"
        f"Content-Length: {len(body.encode())}\r\n\r\n{body}"
    ).encode()


_UNAUTHORIZED = _answer(
    "401 Unauthorized",
    f"send the header `Authorization: Bearer KEY`, with the job's {KEY_VARIABLE}",
    "WWW-Authenticate: Bearer\r\n",
)


@cache
def _warn_once() -> None:
    with suppress(OSError):
        print(
            "colo: a connection is not plain HTTP/1, so it is relayed but not counted; "
            "for TLS, HTTP/2 or gRPC use slurm_colo.client or --colo-metrics",
            file=sys.stderr,
        )


async def serve(
    listen: Address,
    to: Address,
    ignore: Collection[str],
    on_ready: Callable[[Address], None],
    command: Callable[[], Awaitable[asyncio.subprocess.Process]] | None = None,
    key: str | None = None,
) -> int:
    """Relay until SIGTERM, then let open requests finish. Raises OSError if it can't listen.

    `command` starts the server. Its end is then the proxy's, and its exit status is returned.
    """
    loop = asyncio.get_running_loop()
    clients: set[_ClientSide] = set()
    server = await loop.create_server(
        lambda: _ClientSide(Observer(ignore, _warn_once), to, clients, key), *listen, backlog=1024
    )
    told_to_end = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, told_to_end.set)
    port = server.sockets[0].getsockname()[1]
    on_ready(Address(listen.host, port))
    child = await command() if command else None
    endings = [asyncio.create_task(each.wait()) for each in (told_to_end, child) if each]
    if child:
        for signum in _RELAYED:
            loop.add_signal_handler(signum, _send, child, signum)
    try:
        announce(port)
        while not (await asyncio.wait(endings, timeout=_ANNOUNCE_S, return_when=_FIRST))[0]:
            announce(port)
        server.close()
        await _drain(clients, _DRAIN_S - (_TERM_WAIT_S if child else 0))
    finally:
        if child:
            await _end(child)
    status = (child.returncode or 0) if child else 0
    return status if status >= 0 else 128 - status


async def _drain(clients: set[_ClientSide], wait_s: float) -> None:
    deadline_s = time.monotonic() + wait_s
    while time.monotonic() < deadline_s and any(
        client.observer.busy or client.transport.get_write_buffer_size() for client in clients
    ):
        await asyncio.sleep(0.05)


def _send(child: asyncio.subprocess.Process, signum: int) -> None:
    with suppress(ProcessLookupError):
        child.send_signal(signum)


async def _end(child: asyncio.subprocess.Process) -> None:
    _send(child, signal.SIGTERM)
    try:
        await asyncio.wait_for(child.wait(), _TERM_WAIT_S)
    except TimeoutError:
        _send(child, signal.SIGKILL)
        await child.wait()
