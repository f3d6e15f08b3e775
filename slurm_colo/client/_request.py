"""Telling the watcher when a request starts and how long it took."""

from __future__ import annotations

import itertools
import os
import time

from slurm_colo.client._link import Link

_GAPS_PER_MESSAGE = 32
_GAPS_HELD_S = 0.25

_ids = itertools.count()
_link = Link()


def _start_afresh() -> None:
    """A forked worker needs its own connection: the watcher ties open requests to it."""
    global _link
    _link.close()
    _link = Link()


os.register_at_fork(after_in_child=_start_afresh)


def announce(port: int = 0) -> None:
    """Say that requests will be reported, and at which port they are taken if that is known."""
    _link.send(f"source {port}")


class Request:
    """One request. As a context manager it starts on entry, and ends or fails on exit."""

    def __init__(self) -> None:
        self._id: int | None = None
        self._reported_s = 0.0
        self._token_s: float | None = None
        self._gaps_ms: list[str] = []

    def __enter__(self) -> Request:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish(ok=kind is None)

    async def __aenter__(self) -> Request:
        return self.start()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish(ok=kind is None)

    def start(self) -> Request:
        self._id, self._token_s = next(_ids), None
        _link.send(f"start {self._id} {time.monotonic():.6f}")
        return self

    def token(self) -> None:
        """Note that a token went out, for `ttft-` and `itl-` SLOs."""
        if self._id is None:
            return
        now_s = time.monotonic()
        if self._token_s is None:
            _link.send(f"token {self._id} {now_s:.6f}")
            self._reported_s = now_s
        else:
            self._gaps_ms.append(f"{(now_s - self._token_s) * 1000:.2f}")
            if len(self._gaps_ms) >= _GAPS_PER_MESSAGE or now_s - self._reported_s > _GAPS_HELD_S:
                self._report_gaps()
                self._reported_s = now_s
        self._token_s = now_s

    def finish(self, ok: bool) -> None:
        """Only the first call counts."""
        if self._id is not None:
            self._report_gaps()
            _link.send(f"{'end' if ok else 'fail'} {self._id} {time.monotonic():.6f}")
            self._id = None

    def may_be_endless(self) -> None:
        """It may be a page's subscription, so it counts only if the server ends it."""
        if self._id is not None:
            _link.send(f"endless {self._id}")

    def drop(self) -> None:
        """It turned out to say nothing about the server's speed."""
        if self._id is not None:
            _link.send(f"drop {self._id}")
            self._id = None

    def _report_gaps(self) -> None:
        if self._gaps_ms:
            _link.send("itl " + " ".join(self._gaps_ms))
            self._gaps_ms.clear()
