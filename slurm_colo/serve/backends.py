"""The replicas that can take a request, and the requests that wait for one."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Backend:
    url: str
    asleep: bool = False  # its GPU memory is swapped out, so its first answer is slow
    doubted: bool = False  # it has not answered a health check, or is about to end
    closed: bool = False  # to new requests
    refused: bool = False  # a connection; it gets no request until it answers a health check
    open: int = 0  # requests in hand
    unanswered: int = 0  # those of them that have had no byte yet
    answers: int = 0  # counts up whenever it sends a client anything
    taken_s: float = 0.0  # when it was last given a request


class Backends:
    def __init__(self, most_waiting: int, wait_s: float) -> None:
        self.by_job: dict[str, Backend] = {}
        self.on_trouble: Callable[[], None] = lambda: None  # a replica is needed, or has failed
        self.waiting = 0
        self.asked_s = time.monotonic()  # when the last request came or ended
        self._most_waiting, self._wait_s = most_waiting, wait_s
        self._changed = asyncio.Event()

    def changed(self) -> None:
        """Call it once a backend may have become usable."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def take(self, since_s: float) -> Backend | None:
        """The one with the least work. None if the request has waited too long, or too many do."""
        self.asked_s = time.monotonic()
        while not (usable := [e for e in self.by_job.values() if not (e.closed or e.refused)]):
            if self.waiting >= self._most_waiting:
                return None
            self.waiting += 1
            if self.waiting == 1:
                self.on_trouble()
            try:
                async with asyncio.timeout(since_s + self._wait_s - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                return None
            finally:
                self.waiting -= 1
        chosen = min(usable, key=lambda each: (each.doubted, each.asleep, each.open, each.taken_s))
        chosen.taken_s = time.monotonic()
        return chosen
