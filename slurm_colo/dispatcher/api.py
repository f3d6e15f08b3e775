"""The dispatcher's HTTP door: every request is authenticated and typed before a route sees it."""

import asyncio
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from aiohttp import web

from slurm_colo.daemon.rate_limit import RateLimit
from slurm_colo.model import ColoError
from slurm_colo.rpc import munge
from slurm_colo.rpc.client import CREDENTIAL_HEADER, MAX_REQUEST_BYTES, digest

Request = TypeVar("Request")

_REQUESTS_PER_S, _BYTES_PER_S = 20, 8 * 2**20
_REQUESTS_AT_ONCE, _LONGEST_WAIT_S = 100, 5.0
_CONNECTION_S = 60.0
_MOST_STRANGERS, _REFUSAL_S = 1024, 0.5


@dataclass(frozen=True)
class Caller:
    uid: int
    operator: bool = False  # or an admin, in Slurm's accounts

    @property
    def is_admin(self) -> bool:
        """Root, or the account that the dispatcher runs as."""
        return self.uid in (0, os.geteuid())

    @property
    def sees_all(self) -> bool:
        return self.is_admin or self.operator


class Api:
    def __init__(
        self, munge_socket: str | None, operators: Callable[[], Collection[int]] = tuple
    ) -> None:
        self._operators = operators
        self._shares: dict[int, RateLimit] = {}
        self._munge_socket = munge_socket
        self._strangers: dict[web.RequestHandler, None] = {}  # no credential yet; oldest first
        self.app = web.Application(client_max_size=MAX_REQUEST_BYTES + 1)

    async def _admit(self, uid: int, size: int) -> bool:
        """Each user has a share of our time. Past it, requests first wait and then are refused."""
        share = self._shares.setdefault(uid, RateLimit(_REQUESTS_PER_S, _REQUESTS_AT_ONCE))
        share.refill(time.monotonic())
        if (wait_s := -share.left / _REQUESTS_PER_S) > _LONGEST_WAIT_S:
            return False
        share.left -= 1 + _REQUESTS_PER_S * size / _BYTES_PER_S
        await asyncio.sleep(wait_s)
        return True

    def add(
        self, route: str, request_type: type[Request], handler: Callable[[Caller, Request], object]
    ) -> None:
        """Serve a plain or async function. A ColoError from it reaches the client as one."""

        async def serve(http: web.Request) -> web.Response:
            credential = http.headers.get(CREDENTIAL_HEADER, "")
            try:
                # The credential comes first, so that a stranger cannot make us read a large body.
                signed, uid = munge.decode(credential, self._munge_socket)
            except ColoError as error:
                await asyncio.sleep(_REFUSAL_S)
                return web.Response(status=401, text=str(error))
            self._strangers.pop(http.protocol, None)
            caller = Caller(uid, uid in self._operators())
            size = MAX_REQUEST_BYTES if http.content_length is None else http.content_length
            if not (caller.is_admin or await self._admit(uid, size)):
                return web.Response(status=429, text="too many requests; try again in a moment")
            body = await http.read()
            if signed != digest(route, body):
                return web.Response(status=401, text="the credential is for another request")
            try:
                request = msgspec.json.decode(body, type=request_type)
            except (ValueError, RecursionError) as error:
                return web.Response(status=400, text=f"bad {route} request: {error}")
            try:
                reply = handler(caller, request)
                encoded = msgspec.json.encode(await reply if inspect.isawaitable(reply) else reply)
                signature = munge.encode(digest(credential, encoded), self._munge_socket)
            except ColoError as error:
                return web.Response(status=409, text=str(error))
            return web.Response(body=encoded, headers={CREDENTIAL_HEADER: signature})

        self.app.router.add_post(f"/v1/{route}", serve)

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        assert runner.server
        sweeper = asyncio.create_task(_drop_lingerers(runner))
        try:
            with closing(await self._listen(runner.server, host, port)):
                yield
        finally:
            sweeper.cancel()
            await runner.cleanup()

    async def _listen(self, server: web.Server, host: str, port: int) -> asyncio.Server:
        def connect() -> web.RequestHandler:
            """The oldest stranger goes. A limit by address would shut out a whole login node."""
            if len(self._strangers) >= _MOST_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.force_close()
            connection = server()
            self._strangers[connection] = None
            return connection

        try:
            return await asyncio.get_running_loop().create_server(connect, host, port, backlog=128)
        except OSError as error:
            raise ColoError(
                f"cannot listen on {host}:{port} ({error.strerror}); stop the other "
                "dispatcher, or change [dispatcher] in colo.toml"
            ) from error


async def _drop_lingerers(runner: web.AppRunner) -> None:
    """A call takes moments, so a connection that stays is only using up our descriptors."""
    while server := runner.server:
        before = set(server.connections)
        await asyncio.sleep(_CONNECTION_S)
        for connection in before.intersection(server.connections):
            connection.force_close()
