"""A real `colo proxy` between two sockets that the test holds."""

import os
import random
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile

import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.cli.main import main
from slurm_colo.client._key import KeyCheck

POST = b"POST /infer HTTP/1.1\r\nhOsT:  odd\r\nContent-Length: 0\r\n\r\n"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"HTTP/1.1 204 No Content\r\n\r\n"


class Bench:
    def __init__(self, stack, folder):
        self.stack = stack
        self.watcher = self.keep(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.watcher.bind(str(folder / "s"))
        self.watcher.listen()
        self.server = self.keep(socket.create_server(("127.0.0.1", 0)))
        to = str(self.server.getsockname()[1])
        self.proxy = subprocess.Popen(
            [sys.executable, "-m", "slurm_colo", "proxy", "--listen", "0", "--to", to],
            env=os.environ | {"COLO_SOCKET": "s"},
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(self.proxy)
        stack.callback(self.proxy.kill)
        self.port = int(re.search(r":(\d+)", self.proxy.stderr.readline())[1])
        self.link = None

    def keep(self, connection):
        connection.settimeout(60)
        return self.stack.enter_context(connection)

    def call(self, data):
        client = self.keep(socket.create_connection(("127.0.0.1", self.port)))
        client.sendall(data)
        return client

    def connect(self, data=POST):
        client, server = self.call(data), self.keep(self.server.accept()[0])
        assert receive(server, len(data)) == data
        return client, server

    def event(self):
        self.link = self.link or self.keep(self.watcher.accept()[0])
        word = self.link.recv(999).split()[0].decode()
        return self.event() if word == "source" else word


def receive(connection, size=None):
    with connection.makefile("rb") as stream:
        return stream.read(size)


def passes(source, sink, data):
    source.sendall(data)
    assert receive(sink, len(data)) == data


@pytest.fixture
def bench(tmp_path_factory):
    with ExitStack() as stack:
        yield Bench(stack, tmp_path_factory.mktemp("p"))


def test_streams_at_once_keeps_alive_and_outlives_the_watcher(bench):
    client, server = bench.connect()
    assert bench.event() == "start"
    passes(server, client, STREAM + b"1\r\na\r\n")
    assert bench.event() == "token"
    passes(server, client, b"0\r\n\r\n")
    assert bench.event() == "end"
    bench.link.close()
    bench.watcher.close()
    passes(client, server, POST)
    passes(server, client, DONE)


def test_any_bytes_pass_both_ways_and_each_direction_closes_alone(bench):
    client, server = bench.connect(b"\x16\x03\x01\n")
    data = random.Random(0).randbytes(16 << 20)
    with ThreadPoolExecutor() as pool:
        for source, sink in ((client, server), (server, client)):
            received = pool.submit(receive, sink)
            source.sendall(data)
            source.shutdown(socket.SHUT_WR)
            assert received.result() == data
    assert "relayed but not counted" in bench.proxy.stderr.readline()


def test_a_client_that_does_not_read_holds_the_server_back(bench):
    _, server = bench.connect()
    server.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
    server.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(256):
            server.sendall(bytes(1 << 20))


def test_the_server_learns_that_the_client_left(bench):
    client, server = bench.connect()
    client.close()
    assert server.recv(1) == b""
    server.close()
    assert [bench.event(), bench.event()] == ["start", "fail"]


def test_a_server_that_is_not_up_is_a_502(bench):
    bench.server.close()
    assert re.match(rb"(?s)HTTP/1.1 502 .*correct --to\n$", bench.call(POST).recv(999))


def test_open_requests_finish_after_sigterm(bench):
    client, server = bench.connect()
    bench.proxy.terminate()
    passes(server, client, STREAM + b"1\r\na\r\n")
    passes(server, client, b"0\r\n\r\n")
    assert bench.proxy.wait(60) == 0


def test_bad_addresses():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for listen, to, message in [
            (port, "1", "cannot listen on"),
            (port, f"localhost:{port}", "give the proxy its own"),
            (port, "http://localhost:80", "write 8000 or HOST:8000"),
            ("99999", port, "not an address"),
        ]:
            done = CliRunner().invoke(main, ["proxy", "--listen", listen, "--to", to])
            assert done.exit_code != 0
            assert message in done.stderr


def test_a_client_that_stops_reading_is_not_counted(bench):
    _, server = bench.connect()
    server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n")
    server.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while True:
            server.sendall(bytes(1 << 20))
    assert [bench.event(), bench.event()] == ["start", "drop"]


CHILD = """
import os, socket, sys
assert sys.argv[1] == "--port=" + os.environ["COLO_PORT"]
server = socket.create_server(("127.0.0.1", int(os.environ["COLO_PORT"])))
print("up", flush=True)
sys.exit(int(server.accept()[0].recv(9)))
"""


@pytest.mark.parametrize("ending, status", [("server", 7), ("proxy", 143)])
def test_the_proxy_and_its_server_end_together(ending, status):
    argv = ["proxy", "--listen", "0", "--", sys.executable, "-c", CHILD, "--port={port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "slurm_colo", *argv], **pipes) as proxy:
        port = int(re.search(r":(\d+)", proxy.stderr.readline())[1])
        assert proxy.stdout.readline() == "up\n"
        [child] = psutil.Process(proxy.pid).children()
        if ending == "proxy":
            proxy.terminate()
        else:
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(b"7")
        assert proxy.wait(60) == status
        assert not child.is_running()


def test_a_server_is_not_started_on_a_port_that_is_taken(tmp_path, monkeypatch):
    monkeypatch.delenv("COLO_PORT", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, touch = str(taken.getsockname()[1]), ["--", "touch", str(tmp_path / "ran")]
        for arguments, message in [
            (["--listen", port, *touch], "cannot listen on"),
            (["--listen", "0", "--to", port, *touch], "the server cannot have"),
            (["--listen", port, *touch, f"--port={port}"], "give the server {port}"),
            (touch, "give --listen"),
            (["--listen", "0"], "give the server's command"),
        ]:
            done = CliRunner().invoke(main, ["proxy", *arguments])
            assert done.exit_code != 0
            assert message in done.stderr
    assert not (tmp_path / "ran").exists()


KEYED = POST.replace(b"hOsT", b"authorization: Bearer s3creT\r\nhOsT")


@pytest.mark.parametrize("key, host", [(None, "127.0.0.1"), ("s3creT", "0.0.0.0")])
def test_only_a_key_opens_the_jobs_port_to_other_machines(monkeypatch, key, host):
    async def serve(listen, *_):
        print(listen)

    monkeypatch.setattr("slurm_colo.cli.proxy.serve", serve)
    env = {"COLO_PORT": "8000", "COLO_API_KEY": key}
    assert CliRunner().invoke(main, ["proxy", "--to", "1"], env=env).stdout == f"{host}:8000\n"


def test_an_empty_key_is_not_taken_for_none():
    done = CliRunner().invoke(main, ["proxy", "--listen", "0"], env={"COLO_API_KEY": ""})
    assert done.exit_code and "COLO_API_KEY must be" in done.stderr


@pytest.mark.parametrize("wrong", [POST, KEYED.replace(b"s3creT", b"s3cret"), b"\x16\x03\x01\n"])
def test_each_request_of_a_connection_must_show_the_key(tmp_path_factory, monkeypatch, wrong):
    monkeypatch.setenv("COLO_API_KEY", "s3creT")
    with ExitStack() as stack:
        client, server = Bench(stack, tmp_path_factory.mktemp("p")).connect(KEYED)
        passes(server, client, DONE)
        client.sendall(wrong + KEYED)
        assert client.recv(999).startswith(b"HTTP/1.1 401 ")
        client.close()
        assert receive(server) == b""


@given(st.lists(st.sampled_from(["plain", "sized", "chunked", "wrong"])), st.integers(1, 99))
def test_however_the_bytes_come_just_the_requests_before_a_wrong_one_pass(kinds, size):
    requests = {
        "plain": KEYED,
        "sized": KEYED.replace(b": 0", b": %d" % len(POST)) + POST,
        "chunked": KEYED.replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        + b"1\r\na\r\n0\r\n\r\n",
        "wrong": POST,
    }
    check, data = KeyCheck("s3creT"), b"".join(map(requests.get, kinds))
    passed = b"".join(check.admit(data[at : at + size]) for at in range(0, len(data), size))
    assert passed == b"".join(map(requests.get, takewhile("wrong".__ne__, kinds)))
    assert check.refused == ("wrong" in kinds)
