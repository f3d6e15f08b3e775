"""Scraping a real server, which here runs inside the test's own process."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from watcher.sessions.rig import stopped

from slurm_colo.model import ColoError, Endpoint
from slurm_colo.watcher.scrape import fetch, worker
from slurm_colo.watcher.scrape.key import find_key


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        count = len(self.server.paths)
        page = f"latency_seconds_count {count}\nlatency_seconds_sum {count * 0.5}\n".encode()
        if self.path == "/slow":
            self.rfile.read()
            return
        statuses = {"/moved": 307, "/missing": 404, "/locked": 401}
        self.send_response(statuses.get(self.path, 200))
        self.send_header("Location", "/metrics")
        self.end_headers()
        self.wfile.write(page.ljust(fetch.MAX_PAGE_BYTES + 1) if self.path == "/large" else page)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_scraped_latency_pauses_training(rig, server):
    rig.add(1, os.getpid(), slo="p99:100ms", metrics=Endpoint(server.server_port))
    trainer = rig.trainer()
    rig.sync_until(lambda: stopped(trainer) and "missed" in rig.summaries[1])
    assert rig.slo().latency_ms == pytest.approx(500, rel=0.01)
    assert "only means" in rig.slo().note
    assert "only means" in rig.summaries[1]


def _workers():
    ours = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [child for child in ours if child.cmdline()[-1:] == [worker.__name__]]


def test_pages_are_read_without_privileges_by_a_process_that_is_replaced(rig, server):
    rig.add(1, os.getpid(), slo="p99:100ms", metrics=Endpoint(server.server_port))
    rig.sync_until(lambda: server.paths)
    (first,) = _workers()
    assert 0 not in (*first.uids(), *first.gids())
    assert "CapPrm:\t0000000000000000" in Path(f"/proc/{first.pid}/status").read_text()
    first.kill()
    rig.sync_until(lambda: not first.is_running())
    scrapes = len(server.paths)
    rig.sync_until(lambda: len(server.paths) > scrapes + 2 and "only means" in rig.slo().note)


def test_the_watcher_loads_no_parser_of_metrics():
    code = "import sys, slurm_colo.cli.watcher; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.rpartition(".")[2] for name in loaded if ".watcher.scrape." in name}
    assert ours == {"scraper", "messages", "key"}


def test_a_port_that_is_not_the_jobs_is_never_called(rig, server):
    job = rig.spawn("sleep", "600")
    rig.add(1, job.pid, slo="p99:100ms", metrics=Endpoint(server.server_port))
    rig.sync_until(lambda: "does not listen on" in rig.summaries[1])
    assert server.paths == []


@pytest.mark.parametrize(
    "path, note",
    [
        ("/locked", "API key"),
        ("/moved", "redirects"),
        ("/missing", "HTTP 404"),
        ("/large", "exceeds"),
        ("/slow", "took"),
    ],
)
def test_a_bad_page_is_explained(rig, server, path, note):
    rig.add(1, os.getpid(), slo="p99:100ms", metrics=Endpoint(server.server_port, path))
    rig.sync_until(lambda: note in rig.slo().note and server.paths)
    assert set(server.paths) == {path}


LOCKED = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer s3cret" else 401)
        self.end_headers()
        self.server.n = n = getattr(self.server, "n", 0) + 1
        self.wfile.write(b"latency_count %d\\nlatency_sum %d\\n" % (n, n))
server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.mark.parametrize("variable", ["COLO_METRICS_KEY", "LLAMA_API_KEY", "COLO_METRICS_KEY_FILE"])
def test_the_key_comes_from_the_job(rig, tmp_path, variable):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    rig.env[variable] = "key" if variable.endswith("FILE") else "s3cret"
    job = rig.spawn(sys.executable, "-c", LOCKED, stdout=subprocess.PIPE, cwd=tmp_path)
    rig.add(1, job.pid, slo="mean:2s", metrics=Endpoint(int(job.stdout.readline())))
    rig.sync_until(lambda: rig.slo().state == "met")


@pytest.mark.parametrize("name, other_user", [("key", True), ("pipe", False), ("gone", False)])
def test_only_a_plain_file_of_the_jobs_user_is_read(rig, tmp_path, name, other_user):
    (tmp_path / "key").write_text("s3cret")
    os.mkfifo(tmp_path / "pipe")
    rig.env["COLO_METRICS_KEY_FILE"] = str(tmp_path / name)
    job = rig.spawn("sh", "-c", "echo; sleep 600", stdout=subprocess.PIPE)
    job.stdout.readline()
    with pytest.raises(ColoError, match="COLO_METRICS_KEY_FILE"):
        find_key([job.pid], os.getuid() + other_user)
