import asyncio
import os
import subprocess
import sys

import pytest

from slurm_colo import client


def call(app, path="/generate", method="POST", kind="http"):
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": kind, "path": path, "method": method}
    asyncio.run(client.Middleware(app, ignore=["/docs"])(scope, None, send))
    return sent


def answer(status, *parts):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status})
        for part in parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    return app


def test_middleware_reports_a_stream(events):
    assert len(call(answer(200, b"a", b"b"))) == 4
    assert events == ["start", "token", "itl", "end"]


def test_middleware_reports_errors_and_lets_them_through(events):
    async def broken(*_):
        raise KeyError

    call(answer(500, b"a"))
    with pytest.raises(KeyError):
        call(broken)
    assert events == ["start", "fail"] * 2


@pytest.mark.parametrize(
    "scope",
    [
        {"path": "/metrics", "method": "GET"},
        {"path": "/v2/health/ready", "method": "GET"},
        {"path": "/docs"},
        {"method": "OPTIONS"},
        {"kind": "websocket"},
    ],
)
def test_middleware_skips_what_is_not_inference(events, scope):
    assert call(answer(200), **scope)
    assert events == []


def test_context_managers(events):
    async def handle():
        async with client.request():
            raise KeyError

    with client.request():
        assert events == ["start"]
    with pytest.raises(KeyError):
        asyncio.run(handle())
    assert events == ["start", "end", "start", "fail"]


@pytest.mark.parametrize("path", ["", "/nonexistent", "x" * 500])
def test_without_a_watcher_nothing_happens_and_little_is_imported(path):
    code = """
import sys
before = set(sys.modules)
from slurm_colo import client
with client.request() as request:
    request.token()
client.step(lambda: print("synchronized"))
print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
"""
    env = os.environ | {"COLO_SOCKET": path}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"slurm_colo\n"
