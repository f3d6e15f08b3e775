"""Following Gradio's queue, where one call asks and another brings the answer.

The POST that joins the queue is answered at once, with an id. The result comes under that id, in
a stream that may serve a whole session.
"""

from __future__ import annotations

import re

from slurm_colo.client._request import Request

JOINS = re.compile(r"/gradio_api/(queue/join|call/[^/]+)$")
RESULTS = re.compile(r"/gradio_api/(?:queue/data|call/[^/]+/(\w+))$")

_MOST_OPEN = 4096
_HEAD_BYTES = 256  # an event begins with its kind and its id
_ID = re.compile(rb'"event_id": ?"(\w+)"')
_KIND = re.compile(rb'"msg": ?"process_(\w+)"|^event: (\w+)')

_open: dict[bytes, Request | None] = {}  # by id. None: it ended before its id was told


def queued(answer: bytes, request: Request) -> bool:
    """False if the answer has no id."""
    if not (match := _ID.search(answer)):
        return False
    if match[1] in _open:
        del _open[match[1]]
        request.finish(ok=True)
    else:
        _remember(match[1], request)
    return True


class Results:
    """Reads a stream of results. `event_id`: the one that it is all about, if any."""

    def __init__(self, event_id: str | None) -> None:
        self._event_id = (event_id or "").encode()
        self._head = self._tail = b""

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            self._take(line)
            self._read()
            self._head = self._tail = b""
        self._take(rest)

    def _take(self, data: bytes) -> None:
        self._head += data[: _HEAD_BYTES - len(self._head)]
        self._tail = (self._tail + data[-_HEAD_BYTES:])[-_HEAD_BYTES:]

    def _read(self) -> None:
        named, found = _ID.search(self._head), _KIND.search(self._head)
        event_id, kind = named[1] if named else self._event_id, found and (found[1] or found[2])
        if kind == b"generating" and (request := _open.get(event_id)):
            request.token()
        elif kind in (b"completed", b"complete", b"error"):
            if request := _open.pop(event_id, None):
                request.finish(kind != b"error" and b'"success":false' not in self._tail)
            else:
                _remember(event_id, None)


def _remember(event_id: bytes, request: Request | None) -> None:
    _open[event_id] = request
    if len(_open) > _MOST_OPEN and (oldest := _open.pop(next(iter(_open)))):
        oldest.drop()
