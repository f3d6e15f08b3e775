"""Root's side of scraping: it finds the job's port and key, and leaves the page to `worker`."""

import asyncio
import itertools
import socket
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Self
from weakref import WeakKeyDictionary

import msgspec

from slurm_colo.model import ColoError, Endpoint, Slo, host_and_port
from slurm_colo.watcher.observe.listeners import Listener, listeners
from slurm_colo.watcher.scrape.key import find_key
from slurm_colo.watcher.scrape.messages import MAX_MESSAGE_BYTES, Order, Result

_PATIENCE_S = 30.0  # far beyond the worker's own limits: it hangs
_LOST = "the process that reads the metrics has ended, and starts again"
_RESULT = msgspec.msgpack.Decoder(Result)


class _Worker:
    """One process for all jobs. It runs only while a job is scraped."""

    def __init__(self) -> None:
        self.users = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._waiting: dict[int, asyncio.Future[Result]] = {}

    async def ask(self, order: Order) -> Result:
        loop = asyncio.get_running_loop()
        self._waiting[order.number] = loop.create_future()
        deadline = loop.call_later(_PATIENCE_S, self.stop)
        try:
            if not self._process:
                self._start()
            self.tell(order)
            return await self._waiting[order.number]
        finally:
            deadline.cancel()
            del self._waiting[order.number]

    def tell(self, order: Order) -> None:
        if self._channel:
            try:
                self._channel.send(msgspec.msgpack.encode(order), socket.MSG_NOSIGNAL)
            except OSError:
                self.stop()

    def stop(self) -> None:
        if self._process and self._channel:
            asyncio.get_running_loop().remove_reader(self._channel)
            self._channel.close()
            self._process.kill()
            self._process.wait()
        self._process = self._channel = None
        for number in self._waiting:
            self._answer(Result(number, fault=_LOST))

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        isolated = ["-I"] if sys.flags.isolated else ["-P"]
        command = [sys.executable, *isolated, "-m", f"{__package__}.worker"]
        with theirs:
            try:
                self._process = subprocess.Popen(command, stdin=theirs.fileno())
            except OSError as error:
                ours.close()
                raise ColoError(
                    f"no process can be started to read the metrics: {error}"
                ) from error
        self._channel = ours
        ours.setblocking(False)
        asyncio.get_running_loop().add_reader(ours, self._read, ours)

    def _read(self, channel: socket.socket) -> None:
        try:
            with suppress(BlockingIOError):
                self._answer(_RESULT.decode(channel.recv(MAX_MESSAGE_BYTES)))
        except (OSError, msgspec.DecodeError):  # which the empty message at its end is too
            self.stop()

    def _answer(self, result: Result) -> None:
        if (waiting := self._waiting.get(result.number)) and not waiting.done():
            waiting.set_result(result)


_workers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Worker] = WeakKeyDictionary()
_numbers = itertools.count()


class Scraper:
    """Scrapes one job again and again, and only at a loopback port that the job holds."""

    def __init__(self, slo: Slo, endpoint: Endpoint, uid: int) -> None:
        self._order, self._uid = Order(next(_numbers), slo, endpoint), uid
        self._worker = _workers.setdefault(asyncio.get_running_loop(), _Worker())
        self._listener: Listener | None = None
        self._key: str | None = None
        self._refused = False

    def __enter__(self) -> Self:
        self._worker.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.users -= 1
        if self._worker.users:
            self._worker.tell(self._order)
        else:
            self._worker.stop()

    async def scrape(self, pids: Collection[int]) -> Result:
        try:
            url = await self._url(pids)
            if self._refused and self._listener:
                holders = [self._listener.pid, *pids]
                self._key = await asyncio.to_thread(find_key, holders, self._uid)
            order = msgspec.structs.replace(self._order, url=url, key=self._key)
            result = await self._worker.ask(order)
        except ColoError as error:
            return Result(self._order.number, fault=str(error))
        self._refused = result.refused
        return result

    async def _url(self, pids: Collection[int]) -> str:
        port, path = self._order.endpoint.port, self._order.endpoint.path.removeprefix("/")
        if not (self._listener and self._listener.belongs_to(pids)):
            found = await asyncio.to_thread(listeners, pids)
            self._listener = next((e for e in found if e.port == port and e.loopback), None)
        if not self._listener:
            raise ColoError(
                f"the job does not listen on 127.0.0.1:{port} yet; "
                "if it stays so, correct --colo-metrics or the server's address"
            )
        host = str(self._listener.loopback)
        return f"http://{host_and_port(host, port)}/{path}"
