"""The dispatcher's HTTP door: every request is authenticated and typed before a route sees it."""

import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from aiohttp import web

from slurm_colo import munge
from slurm_colo.model import ColoError
from slurm_colo.protocol import CREDENTIAL_HEADER, MAX_REQUEST_BYTES, digest

Request = TypeVar("Request")


@dataclass(frozen=True)
class Caller:
    uid: int

    @property
    def is_admin(self) -> bool:
        """Root, or the account that the dispatcher runs as."""
        return self.uid in (0, os.geteuid())


class Api:
    def __init__(self, munge_socket: str | None) -> None:
        self._munge_socket = munge_socket
        self.app = web.Application(client_max_size=MAX_REQUEST_BYTES + 1)

    def add(
        self, route: str, request_type: type[Request], handler: Callable[[Caller, Request], object]
    ) -> None:
        """Serve a plain or async function. A ColoError from it reaches the client as one."""

        async def serve(http: web.Request) -> web.Response:
            try:
                # The credential comes first, so that a stranger cannot make us read a large body.
                signed, uid = munge.decode(
                    http.headers.get(CREDENTIAL_HEADER, ""), self._munge_socket
                )
                body = await http.read()
                if signed != digest(route, body):
                    raise ColoError("the munge credential was made for another request")
            except ColoError as error:
                return web.Response(status=401, text=str(error))
            try:
                request = msgspec.json.decode(body, type=request_type)
            except ValueError as error:
                return web.Response(status=400, text=f"bad {route} request: {error}")
            try:
                reply = handler(Caller(uid), request)
                if inspect.isawaitable(reply):
                    reply = await reply
            except ColoError as error:
                return web.Response(status=409, text=str(error))
            return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

        self.app.router.add_post(f"/v1/{route}", serve)

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise ColoError(
                    f"cannot listen on {host}:{port} ({error.strerror}); stop the other "
                    "dispatcher, or change [dispatcher] in colo.toml"
                ) from error
            yield
        finally:
            await runner.cleanup()
