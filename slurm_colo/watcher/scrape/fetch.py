"""Getting a job's metrics page, with no redirects and in bounded size and time."""

import aiohttp

from slurm_colo.model import ColoError

MAX_PAGE_BYTES = 2 << 20
TIMEOUT_S = 2.0


class RefusedError(ColoError):
    """The server wants an API key, or another one."""


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
        headers={"Accept": "text/plain", "Accept-Encoding": "identity"},
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def fetch(
    session: aiohttp.ClientSession, url: str, key: str | None, *, last: bool = False
) -> bytes:
    """`last`: close the connection afterwards, so that the next may reach another worker."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    if last:
        headers["Connection"] = "close"
    try:
        async with session.get(url, allow_redirects=False, headers=headers) as response:
            return await _body(response)
    except TimeoutError as error:
        raise ColoError(f"the metrics took over {TIMEOUT_S:g} s to answer") from error
    except (aiohttp.ClientError, ValueError) as error:
        raise ColoError(
            f"the metrics' port gave no HTTP answer ({type(error).__name__}); check --colo-metrics"
        ) from error


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if 300 <= response.status < 400:
        raise ColoError(
            "the metrics page redirects, which is not followed; "
            "give its final path, such as --colo-metrics=PORT/metrics/"
        )
    if response.status in (401, 403):
        raise RefusedError(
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
