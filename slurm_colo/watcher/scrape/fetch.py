"""Getting a job's metrics page, as root may: only from a loopback port that the job holds."""

import asyncio
from collections.abc import Collection
from typing import Self

import aiohttp

from slurm_colo.model import ColoError, Endpoint
from slurm_colo.watcher.listeners import Listener, listeners
from slurm_colo.watcher.scrape.key import find_key

MAX_PAGE_BYTES = 2 << 20
TIMEOUT_S = 2.0


class Fetcher:
    """Fetches one endpoint again and again. Make it inside the event loop."""

    def __init__(self, endpoint: Endpoint, uid: int) -> None:
        self._endpoint, self._uid = endpoint, uid
        self._listener: Listener | None = None
        self._key: str | None = None
        self._refused = False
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
            found = await asyncio.to_thread(listeners, pids)
            self._listener = next((e for e in found if e.port == port and e.loopback), None)
        if not self._listener:
            raise ColoError(
                f"the job does not listen on 127.0.0.1:{port} yet; "
                "if it stays so, correct --colo-metrics or the server's address"
            )
        if self._refused:
            self._key = await asyncio.to_thread(find_key, [self._listener.pid, *pids], self._uid)
        host = str(self._listener.loopback)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}{path}"
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else None
        try:
            async with self._session.get(url, allow_redirects=False, headers=headers) as response:
                self._refused = response.status in (401, 403)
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
    if response.status in (401, 403):
        raise ColoError(
            "the metrics page wants an API key; set COLO_METRICS_KEY or COLO_METRICS_KEY_FILE "
            "in the server's environment"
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
