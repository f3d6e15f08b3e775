"""Hooks for code that runs inside a --colo job. Anywhere else they do nothing.

They use only the standard library, never wait for the watcher, and raise nothing of their own.
"""

import os
import sys
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from typing import Any

from slurm_colo.client._link import SOCKET_VARIABLE, Link
from slurm_colo.client._request import Request, is_inference

__all__ = ["Middleware", "request", "step"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]


def request() -> Request:
    """Wrap each request in `with request():`. A streaming server also calls its `token()`."""
    return Request()


class Middleware:
    """Reports the HTTP requests of an ASGI app, but for health checks and the paths in `ignore`."""

    def __init__(self, app: _App, ignore: Collection[str] = ()) -> None:
        self.app = app
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if not self._counts(scope):
            return await self.app(scope, receive, send)
        current = Request().start()
        ok = False

        async def observe(message: _Message) -> None:
            nonlocal ok
            await send(message)
            if message["type"] == "http.response.start":
                ok = message["status"] < 400
            elif message["type"] in ("http.response.body", "http.response.pathsend"):
                if not message.get("more_body"):
                    current.finish(ok)  # not when the app returns: background tasks come first
                elif ok and message.get("body"):
                    current.token()

        try:
            return await self.app(scope, receive, observe)
        finally:
            current.finish(ok=False)

    def _counts(self, scope: _Message) -> bool:
        return (
            SOCKET_VARIABLE in os.environ
            and scope["type"] == "http"
            and scope["path"] not in self._ignore
            and is_inference(scope["method"], scope["path"])
        )


class _Neighbours:
    """Whether a job with an SLO shares our GPU, by the watcher's latest word."""

    def __init__(self) -> None:
        self._link = Link()
        self._link.greeting = "step"
        self._slo = False

    def have_slo(self) -> bool:
        while words := self._link.receive():
            if words[0] == "beside":
                self._slo = words[1:] == ["1"]
        return self._slo and self._link.connected


_neighbours = _Neighbours()


def step(synchronize: Callable[[], object] | None = None) -> None:
    """Call after each training step, so that a pause frees the GPU within one step.

    While a job with an SLO shares the GPU, it waits for the queued kernels: through PyTorch, or by
    calling `synchronize`.
    """
    if _neighbours.have_slo():
        (synchronize or _synchronize_torch)()


def _synchronize_torch() -> None:
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized() and not cuda.is_current_stream_capturing():
        cuda.synchronize()
