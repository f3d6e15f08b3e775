"""Reporting the requests of an ASGI app."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from typing import Any

from slurm_colo.client._exchange import STALL_S, Exchange
from slurm_colo.client._link import SOCKET_VARIABLE
from slurm_colo.client._paths import is_inference
from slurm_colo.client._request import announce

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]


class Middleware:
    """Reports the HTTP requests of an ASGI app, but for health checks and the paths in `ignore`."""

    def __init__(self, app: _App, ignore: Collection[str] = ()) -> None:
        self.app = app
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if SOCKET_VARIABLE not in os.environ:
            return await self.app(scope, receive, send)
        if scope["type"] != "http" or not is_inference(
            scope["method"], scope["path"], self._ignore
        ):
            announce()
            return await self.app(scope, receive, send)
        call = _Call(Exchange(scope["method"], scope["path"]), receive, send)
        try:
            return await self.app(scope, call.receive, call.send)
        finally:
            call.close()


class _Call:
    """Stands between the server and the app for one request."""

    def __init__(self, exchange: Exchange, receive: _Receive, send: _Send) -> None:
        self._exchange, self._receive, self._send = exchange, receive, send
        self._uploading = True
        self._upload_timer: Callable[[], None] | None = None
        exchange.start()  # at once, since the app may queue it before reading it, or never read it

    async def receive(self) -> _Message:
        if self._uploading and not self._upload_timer:
            self._upload_timer = _when_stalled(self._exchange.await_upload)
        message = await self._receive()
        if self._uploading and not message.get("more_body"):
            self._end_upload()
            if message["type"] == "http.request":
                self._exchange.start()
        return message

    async def send(self, message: _Message) -> None:
        call_off = _when_stalled(self._exchange.drop)
        try:
            await self._send(message)
        finally:
            call_off()
        if message["type"] == "http.response.start":
            self._end_upload()
            headers = {name.lower(): text.lower() for name, text in message.get("headers", ())}
            self._exchange.answer(message["status"], headers)
        elif message["type"] in ("http.response.body", "http.response.pathsend"):
            self._exchange.body(bytes(message.get("body", b"")))
            if not message.get("more_body"):
                self._exchange.finish(True)  # not when the app returns: background tasks come first

    def close(self) -> None:
        self._end_upload()
        self._exchange.finish(False)

    def _end_upload(self) -> None:
        self._uploading = False
        if self._upload_timer:
            self._upload_timer()


def _when_stalled(action: Callable[[], None]) -> Callable[[], None]:
    """Returns what calls it off. Under another event loop than asyncio's, nothing is timed."""
    try:
        timer = sys.modules["asyncio"].get_running_loop().call_later(STALL_S, action)
    except (KeyError, RuntimeError):
        return lambda: None
    cancel: Callable[[], None] = timer.cancel
    return cancel
