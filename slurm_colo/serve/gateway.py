"""The service's one address. It checks the key, and relays each request to one replica, once."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from slurm_colo.client._key import is_bearer
from slurm_colo.serve.backends import Backend, Backends

_HOP_BY_HOP = frozenset(
    ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"]
)
_UNREACHED = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
_WHOLE_BYTES = 1 << 16  # a body up to this size goes in one piece with its head
_MESSAGE_BYTES = 1 << 26  # of a WebSocket
_RETRY_AFTER_S = 10
_CLOSING_S = 10.0


class Gateway:
    def __init__(self, backends: Backends, key: str, most_open: int) -> None:
        self._backends, self._key, self._most_open = backends, key.encode(), most_open
        self._open = 0

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[int]:
        """Yields the port. Leaving gives open requests a moment to end."""
        async with aiohttp.ClientSession(
            # A server may close a kept connection just as we send on it, as llama.cpp does after a
            # stream. That request could not be sent again, so each gets a connection of its own.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=[hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.USER_AGENT, "Content-Type"],
            auto_decompress=False,
        ) as self._client:
            self._client._retry_connection = False  # it would send a GET again by itself
            server = web.Server(
                self._handle, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            runner = web.ServerRunner(server, shutdown_timeout=_CLOSING_S)
            await runner.setup()
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
                yield runner.addresses[0][1]
            finally:
                await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        shown = request.headers.get(hdrs.AUTHORIZATION, "").encode(errors="replace")
        if not is_bearer(shown, self._key):
            text = "send this service's key as `Authorization: Bearer KEY`"
            return _error(401, text, {hdrs.WWW_AUTHENTICATE: "Bearer"})
        if self._open >= self._most_open:
            return _busy(f"{self._most_open} requests are open already")
        self._open += 1
        try:
            return await self._route(request)
        finally:
            self._open -= 1

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        since_s, body = time.monotonic(), None
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if request.body_exists and (request.content_length or _WHOLE_BYTES) < _WHOLE_BYTES:
            body = await request.read()
        while backend := await self._backends.take(since_s):
            backend.open += 1
            try:
                url = URL(backend.url + request.rel_url.raw_path_qs, encoded=True)
                if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
                    return await self._relay_socket(request, backend, url)
                return await self._relay(request, backend, url, body)
            except _UNREACHED:  # so nothing was sent, and another replica may have it
                backend.refused = True
                self._backends.on_trouble()
            except aiohttp.ClientError:
                self._backends.on_trouble()
                return _error(502, "the replica failed; it may have acted on this request")
            finally:
                backend.open -= 1
                self._backends.asked_s = time.monotonic()
        return _busy("no replica is ready")

    async def _relay(
        self, request: web.BaseRequest, backend: Backend, url: URL, body: bytes | None
    ) -> web.StreamResponse:
        data = request.content if body is None and request.body_exists else body
        headers = _passed_on(request.headers)
        headers.add("X-Forwarded-For", request.remote or "")
        backend.unanswered += 1
        try:
            answer = await self._client.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            )
        finally:
            backend.unanswered -= 1
        async with answer:
            backend.answers += 1
            status, headers = answer.status, _passed_on(answer.headers)
            if answer.content.is_eof() and request.method != hdrs.METH_HEAD:
                return web.Response(status=status, headers=headers, body=await answer.read())
            response = web.StreamResponse(status=status, headers=headers)
            try:
                await response.prepare(request)
                while chunk := await answer.content.readany():
                    backend.answers += 1
                    await response.write(chunk)
            except (aiohttp.ClientError, ConnectionError):
                if request.transport:  # or the client would take what it has for the whole answer
                    request.transport.close()
            return response

    async def _relay_socket(
        self, request: web.BaseRequest, backend: Backend, url: URL
    ) -> web.StreamResponse:
        offered = ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, []))
        headers = _passed_on(request.headers).items()
        try:
            theirs = await self._client.ws_connect(
                url,
                headers=[(k, v) for k, v in headers if not k.lower().startswith("sec-websocket")],
                protocols=[each.strip() for each in offered.split(",") if each],
                max_msg_size=_MESSAGE_BYTES,
            )
        except aiohttp.WSServerHandshakeError as error:
            return _error(error.status if error.status >= 400 else 502, "no WebSocket is there")
        async with theirs:
            protocols = [theirs.protocol] if theirs.protocol else []
            ours = web.WebSocketResponse(protocols=protocols, max_msg_size=_MESSAGE_BYTES)
            await ours.prepare(request)
            await asyncio.gather(_pump(ours, theirs), _pump(theirs, ours))
        return ours


Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: Socket, sink: Socket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    lost = source.close_code in (None, aiohttp.WSCloseCode.ABNORMAL_CLOSURE)
    await sink.close(code=aiohttp.WSCloseCode.GOING_AWAY if lost else source.close_code or 1000)


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _HOP_BY_HOP)


def _busy(why: str) -> web.Response:
    return _error(503, f"{why}; try again", {hdrs.RETRY_AFTER: str(_RETRY_AFTER_S)})


def _error(status: int, text: str, headers: dict[str, str] | None = None) -> web.Response:
    """In the form that OpenAI's clients show."""
    return web.json_response(
        {"error": {"message": f"colo: {text}"}}, status=status, headers=headers
    )
