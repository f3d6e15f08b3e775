"""One HTTP request and its answer, by the rules that the proxy and the middleware share."""

from __future__ import annotations

from collections.abc import Mapping

from slurm_colo.client import _gradio
from slurm_colo.client._request import Request
from slurm_colo.client._tokens import Tokens

STALL_S = 1.0  # a client that neither sends nor reads for so long is not waiting for the GPU

_RECEIPT_BYTES = 256
_ENDLESS_TYPES = b"text/event-stream", b"multipart/x-mixed-replace", b"application/x-ndjson"


class Exchange:
    def __init__(self, method: str, path: str) -> None:
        self._method, self._path = method, path
        self._request = Request()
        self._tokens: Tokens | None = None
        self._started = self._ok = False
        self._joins = bool(_gradio.JOINS.search(path))
        self._receipt = b""
        self._results: _gradio.Results | None = None
        if match := _gradio.RESULTS.search(path):  # it only ends the requests of others
            self._results = _gradio.Results(match[1])

    def start(self) -> None:
        """The server has the whole request."""
        if not (self._started or self._results):
            self._started = True
            self._request.start()

    def await_upload(self) -> None:
        """Forget the time so far. It begins again with `start`, or with the answer."""
        self._request.drop()
        self._started = False

    def drop(self) -> None:
        self._request.drop()

    def answer(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        """`headers` are in lower case."""
        self.start()
        self._ok = status < 400
        kind = headers.get(b"content-type", b"")
        if self._method == "GET" and self._path == "/" and kind.startswith(b"text/html"):
            self._request.drop()  # the front page
        elif self._ok and b"content-length" not in headers and not (self._joins or self._results):
            self._tokens = Tokens(kind, headers.get(b"content-encoding", b""))
            if self._method == "GET" and kind.startswith(_ENDLESS_TYPES):
                self._request.may_be_endless()

    def body(self, data: bytes) -> None:
        if self._results:
            self._results.feed(data)
        elif self._joins:
            self._receipt = (self._receipt + data)[:_RECEIPT_BYTES]
        for _ in range(self._tokens.feed(data) if self._tokens else 0):
            self._request.token()

    def finish(self, complete: bool) -> None:
        if self._ok and _gradio.queued(self._receipt, self._request):
            self._request, self._receipt = Request(), b""
        self._request.finish(complete and self._ok and not (self._tokens and self._tokens.failed))
