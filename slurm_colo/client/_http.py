"""Finding where HTTP/1 requests and responses begin and end, in bytes that pass by untouched.

Parsers made for servers refuse what they dislike and copy bodies. This one only looks on: when it
loses track it stops counting, and the connection goes on.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Generator
from typing import NamedTuple

from slurm_colo.client._exchange import Exchange
from slurm_colo.client._paths import is_inference

_MAX_LINE_BYTES = 1 << 16
_MAX_PIPELINED = 1024
_KEPT_HEADERS = b"content-length", b"content-type", b"content-encoding", b"upgrade"
REQUEST_LINE = re.compile(rb"([A-Za-z-]+) (\S+) HTTP/1\.[01]")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_UNTIL_CLOSE = 1 << 62

# A reader yields the number of body bytes to skip, or _LINE, which is answered with the next line.
_LINE = 0
Reader = Generator[int, bytes, None]


class _Framing(NamedTuple):
    chunked: bool
    length: int | None
    headers: dict[bytes, bytes]
    authorization: bytes


class _Open(NamedTuple):
    method: str
    exchange: Exchange | None  # None if it is not counted


class Stream:
    """Drives a reader with bytes as they come."""

    def __init__(self, reader: Reader, on_body: Callable[[bytes], None] | None = None) -> None:
        self._reader, self._on_body = reader, on_body
        self._wanted = next(reader)
        self._line = b""
        self.fed = 0  # bytes, in all

    def feed(self, data: bytes) -> None:
        """Raises ValueError, or StopIteration after an upgrade."""
        at = 0
        while at < len(data):
            if self._wanted == _LINE:
                end = data.find(b"\n", at) + 1 or len(data)
                self._line += data[at:end]
                self.fed += end - at
                at = end
                if len(self._line) > _MAX_LINE_BYTES:
                    raise ValueError("not HTTP/1")
                if self._line.endswith(b"\n"):
                    line, self._line = self._line.strip(), b""
                    self._wanted = self._reader.send(line)
            else:
                taken = min(self._wanted, len(data) - at)
                if self._on_body:
                    self._on_body(data[at : at + taken])
                self.fed += taken
                at += taken
                self._wanted = self._wanted - taken or self._reader.send(b"")


def first_line(pattern: re.Pattern[bytes]) -> Generator[int, bytes, re.Match[bytes]]:
    while not (line := (yield _LINE)):
        pass
    if match := pattern.match(line):
        return match
    raise ValueError("not HTTP/1")


def headers() -> Generator[int, bytes, _Framing]:
    chunked, kept, authorization = False, {}, b""
    while line := (yield _LINE):
        name, _, value = line.lower().partition(b":")
        if name == b"transfer-encoding":
            chunked = value.endswith(b"chunked")
        elif name == b"authorization":
            authorization = line.partition(b":")[2].strip()
        elif name in _KEPT_HEADERS:
            kept[name] = value.strip()
    if chunked:
        kept.pop(b"content-length", None)
    length = kept.get(b"content-length")
    size = None if length is None else _size(length.split(b",")[0], 10)
    return _Framing(chunked, size, kept, authorization)


def body(framing: _Framing) -> Reader:
    if framing.chunked:
        while size := _size((yield _LINE).partition(b";")[0], 16):
            yield size
            yield _LINE
        yield from headers()  # trailers
    elif framing.length:
        yield framing.length


def _size(text: bytes, base: int) -> int:
    if (size := int(text, base)) < 0:
        raise ValueError("not HTTP/1")
    return size


class Observer:
    """Reports the requests of one connection. `on_lost` is called if they are not HTTP/1."""

    def __init__(self, ignore: Collection[str], on_lost: Callable[[], None]) -> None:
        self._ignore = ignore
        self._on_lost = on_lost
        self._open: deque[_Open] = deque()
        self._watching = True
        self._ends_at_close = False
        self._requests = Stream(self._read_requests())
        self._responses = Stream(self._read_responses(), self._on_body)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def from_client(self, data: bytes) -> None:
        self._feed(self._requests, data)

    def from_server(self, data: bytes) -> None:
        self._feed(self._responses, data)

    def client_stalled(self) -> None:
        for _, exchange in self._open:
            if exchange:
                exchange.drop()

    def server_finished(self) -> None:
        if self._ends_at_close and self._open:
            self._finish(complete=True)
        self.close()

    def close(self) -> None:
        self._watching = False
        while self._open:
            self._finish(complete=False)

    def _feed(self, stream: Stream, data: bytes) -> None:
        try:
            if self._watching:
                stream.feed(data)
        except ValueError:
            self._on_lost()
            self.close()
        except StopIteration:
            self.close()

    def _read_requests(self) -> Reader:
        while len(self._open) < _MAX_PIPELINED:
            match = yield from first_line(REQUEST_LINE)
            method, path = match[1].decode(), match[2].partition(b"?")[0].decode("latin-1")
            framing = yield from headers()
            exchange = Exchange(method, path) if is_inference(method, path, self._ignore) else None
            self._open.append(_Open(method, exchange))
            yield from body(framing)
            if exchange:
                exchange.start()

    def _read_responses(self) -> Reader:
        while True:
            status = int((yield from first_line(_STATUS_LINE))[1])
            framing = yield from headers()
            if not self._open or status == 101 or self._open[0].method == "CONNECT":
                return  # a parting 408, or from here on another protocol
            if status < 200:
                continue
            method, exchange = self._open[0]
            if exchange:
                exchange.answer(status, framing.headers)
            if method != "HEAD" and status not in (204, 304):
                self._ends_at_close = not framing.chunked and framing.length is None
                until_close = framing._replace(length=_UNTIL_CLOSE)
                yield from body(until_close if self._ends_at_close else framing)
            self._finish(complete=True)

    def _on_body(self, data: bytes) -> None:
        if exchange := self._open[0].exchange:
            exchange.body(data)

    def _finish(self, complete: bool) -> None:
        if exchange := self._open.popleft().exchange:
            exchange.finish(complete)
