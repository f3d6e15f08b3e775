"""Runs a service in the foreground until SIGTERM or SIGINT, and keeps systemd informed."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

_SETTLE_S = 0.5  # a taken port or lock ends a service within this time


def serve(run: Callable[[], Awaitable[None]]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    address = os.environ.pop("NOTIFY_SOCKET", "")  # it is not for the programs that we run

    async def main() -> None:
        task = asyncio.ensure_future(run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        if address:
            await _tell_systemd(address, task)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())


async def _tell_systemd(address: str, service: asyncio.Future[None]) -> None:
    """Speaks from the event loop, so a loop that stands still lets the watchdog bite."""
    period_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 3e6 or None
    message = b"READY=1"
    wait_s: float | None = _SETTLE_S
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        while not (await asyncio.wait([service], timeout=wait_s))[0]:
            with suppress(OSError):
                systemd.sendto(message, re.sub("^@", "\0", address))
            message, wait_s = b"WATCHDOG=1", period_s
