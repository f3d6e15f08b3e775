"""The process that fetches and parses jobs' metrics for the watcher, without its privileges.

Its standard input is a socket, on which each `Order` is answered with a `Result`.
"""

import asyncio
import os
import pwd
import socket
import time
from contextlib import suppress

import msgspec

from slurm_colo.model import ColoError
from slurm_colo.watcher.scrape import fetch
from slurm_colo.watcher.scrape.messages import MAX_MESSAGE_BYTES, Order, Result
from slurm_colo.watcher.scrape.reader import Reader

_RECONNECT_S = 2.0


class _Job:
    def __init__(self, order: Order) -> None:
        self._reader, self.session = Reader(order.slo, order.endpoint), fetch.session()
        self._connected_s = time.monotonic()

    async def scrape(self, order: Order) -> Result:
        page, began_s = b"", time.monotonic()
        if last := began_s > self._connected_s + _RECONNECT_S:
            self._connected_s = began_s
        try:
            page = await fetch.fetch(self.session, order.url, order.key, last=last)
            window = await self._reader.read(page, began_s, 1000 * (time.monotonic() - began_s))
        except ColoError as error:
            refused = isinstance(error, fetch.RefusedError)
            return Result(order.number, fault=str(error), refused=refused, page_bytes=len(page))
        warning, hurry = self._reader.warning, self._reader.echo.wants_a_look
        return Result(order.number, window, warning=warning, hurry=hurry, page_bytes=len(page))


async def _serve() -> None:
    channel = socket.socket(fileno=0)
    jobs: dict[int, _Job] = {}
    tasks: set[asyncio.Task[None]] = set()

    async def obey(order: Order) -> None:
        if order.number not in jobs:
            jobs[order.number] = _Job(order)
        if not order.url:
            await jobs.pop(order.number).session.close()
            return
        try:
            result = await jobs[order.number].scrape(order)
        except Exception as error:  # one job's odd page must not end the others' scrapes
            result = Result(order.number, fault=f"the metrics cannot be read ({error!r:.200})")
        with suppress(OSError):  # the watcher has gone
            channel.send(msgspec.msgpack.encode(result))

    def read() -> None:
        try:
            order = msgspec.msgpack.decode(channel.recv(MAX_MESSAGE_BYTES), type=Order)
        except (OSError, msgspec.DecodeError):  # likewise
            os._exit(0)
        task = asyncio.create_task(obey(order))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    asyncio.get_running_loop().add_reader(channel, read)
    await asyncio.Event().wait()


def _become_nobody() -> None:
    """Only now, so that our code need not be readable by all, and no other process can trace us."""
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)


if __name__ == "__main__":
    "".encode("idna")  # loads the codec, which the first connection would import
    _become_nobody()
    asyncio.run(_serve())
