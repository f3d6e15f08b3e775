"""The bearer key that the proxy demands of every request."""

import hmac

from slurm_colo.client._http import REQUEST_LINE, Reader, Stream, body, first_line, headers

KEY_VARIABLE = "COLO_API_KEY"
_MAX_HEAD_BYTES = 1 << 17


def is_bearer(authorization: bytes, key: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key)


class KeyCheck:
    """Holds back the head of each request of one connection until it has shown the key."""

    def __init__(self, key: str) -> None:
        self.refused = False
        self._key = key.encode()
        self._held = bytearray()
        self._head_at: int | None = 0  # where an unchecked head begins, counted as `Stream.fed` is
        self._passed = 0
        self._upgraded = False
        self._stream = Stream(self._read())

    def admit(self, data: bytes) -> bytes:
        """What may now go to the server. Nothing does after a refusal."""
        if self.refused or self._upgraded:
            return b"" if self.refused else data
        self._held += data
        try:
            self._stream.feed(data)
        except ValueError:
            self.refused = True
        except StopIteration:
            self._upgraded = True
        count = len(self._held) if self._head_at is None else self._head_at - self._passed
        admitted = bytes(self._held[:count])
        del self._held[:count]
        self._passed += count
        self.refused |= len(self._held) > _MAX_HEAD_BYTES
        return admitted

    def _read(self) -> Reader:
        while True:
            yield from first_line(REQUEST_LINE)
            framing = yield from headers()
            if not is_bearer(framing.authorization, self._key):
                raise ValueError("not the key")
            self._head_at = None
            if framing.headers.get(b"upgrade") == b"websocket":
                return
            yield from body(framing)
            self._head_at = self._stream.fed
