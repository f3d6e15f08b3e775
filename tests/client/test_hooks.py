import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from slurm_colo import client
from slurm_colo.client import _middleware
from slurm_colo.watcher.jobs.environment import share_client
from slurm_colo.watcher.jobs.jobdir import NodeDir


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
    assert events == ["source"]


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


def test_middleware_waits_for_text_before_it_reports_a_token(events):
    chunk = b'data: {"choices": [{"delta": %s}]}\n\n'
    call(answer(200, chunk % b'{"role": "assistant"}', b": ping\n\n", b"data: [DONE]\n\n"))
    call(answer(200, chunk % b'{"content": "Hi"}'))
    assert events == ["start", "end", "start", "token", "end"]


@pytest.mark.parametrize(
    "stalls, expected", [("upload", "start drop start end"), ("download", "start drop")]
)
def test_middleware_does_not_count_a_stalled_client(events, monkeypatch, stalls, expected):
    monkeypatch.setattr(_middleware, "STALL_S", 0.01)

    async def stall(side):
        while side == stalls and "drop" not in events:
            await asyncio.sleep(0.01)
        return {"type": "http.request"}

    async def app(scope, receive, send):
        await receive()
        await answer(200)(scope, receive, send)

    scope = {"type": "http", "path": "/", "method": "POST"}
    asyncio.run(client.Middleware(app)(scope, lambda: stall("upload"), lambda _: stall("download")))
    assert events == expected.split()


@pytest.mark.parametrize("python", [sys.executable, "python3.9"])
def test_the_nodes_copy_needs_no_installation(tmp_path, python):
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"{python} is not installed")
    folder = NodeDir(str(tmp_path), "n1")
    folder.create()
    share_client(folder)
    code = (
        "from slurm_colo import client; client.Middleware(client.request()); print(client.__file__)"
    )
    env = os.environ | {"PYTHONPATH": str(folder.python)}
    bare = subprocess.check_output([python, "-S", "-c", code], env=env, cwd=tmp_path, text=True)
    assert bare.startswith(str(tmp_path))
    subprocess.run([sys.executable, "-m", "slurm_colo", "--version"], env=env, cwd="/", check=True)
