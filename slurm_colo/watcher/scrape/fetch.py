"""Getting a job's metrics page, as root may: only from a loopback port that the job holds."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import aiohttp
import psutil

from slurm_colo.model import ColoError, Endpoint

MAX_PAGE_BYTES = 2 << 20
TIMEOUT_S = 2.0
_LOOPBACK_OF = {
    "0.0.0.0": "127.0.0.1",
    "127.0.0.1": "127.0.0.1",
    "::ffff:127.0.0.1": "127.0.0.1",
    "::": "[::1]",
    "::1": "[::1]",
}


class _Listener(NamedTuple):
    host: str
    pid: int
    fd_link: Path
    socket: Path  # as in socket:[inode]

    def belongs_to(self, pids: Collection[int]) -> bool:
        try:
            return self.pid in pids and self.fd_link.readlink() == self.socket
        except OSError:
            return False


def _find_listener(port: int, pids: Collection[int]) -> _Listener | None:
    for pid in sorted(pids):
        with suppress(psutil.Error, OSError):
            for held in psutil.Process(pid).net_connections("tcp"):
                if held.status != psutil.CONN_LISTEN or not held.laddr:
                    continue
                if held.laddr.port == port and (host := _LOOPBACK_OF.get(held.laddr.ip)):
                    link = Path(f"/proc/{pid}/fd/{held.fd}")
                    return _Listener(host, pid, link, link.readlink())
    return None


class Fetcher:
    """Fetches one endpoint again and again. Make it inside the event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._listener: _Listener | None = None
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            headers={"Accept": "text/plain", "Accept-Encoding": "identity"},
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, pids: Collection[int]) -> bytes:
        """The page, if one of `pids` listens on the port. Raises ColoError otherwise."""
        port, path = self._endpoint.port, "/" + self._endpoint.path.removeprefix("/")
        if not (self._listener and self._listener.belongs_to(pids)):
            self._listener = await asyncio.to_thread(_find_listener, port, pids)
        if not self._listener:
            raise ColoError(
                f"the job does not listen on 127.0.0.1:{port} yet; "
                "if it stays so, correct --colo-metrics or the server's address"
            )
        url = f"http://{self._listener.host}:{port}{path}"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                return await _body(response)
        except TimeoutError as error:
            raise ColoError(f"the metrics took over {TIMEOUT_S:g} s to answer") from error
        except (aiohttp.ClientError, ValueError) as error:
            raise ColoError(
                f"port {port} gave no HTTP answer ({type(error).__name__}); check --colo-metrics"
            ) from error


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if 300 <= response.status < 400:
        raise ColoError(
            "the metrics page redirects, which is not followed; "
            "give its final path, such as --colo-metrics=PORT/metrics/"
        )
    if response.status != 200:
        raise ColoError(
            f"the metrics page answers HTTP {response.status}; "
            "enable the server's metrics, or correct the path in --colo-metrics"
        )
    page = bytearray()
    async for chunk in response.content.iter_any():
        page += chunk
        if len(page) > MAX_PAGE_BYTES:
            raise ColoError(
                f"the metrics page exceeds {MAX_PAGE_BYTES >> 20} MiB; "
                "export fewer series or use `colo proxy`"
            )
    return bytes(page)
