"""What a service tells systemd."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.model import ColoError

SERVICE = """
import asyncio, sys
from slurm_colo.daemon.systemd import serve

async def run():
    if sys.argv[1] == "fail":
        raise OSError("the port is taken")
    await asyncio.Event().wait()

serve(run)
"""


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")  # an abstract address of the kernel's choice
        listener.settimeout(60)
        yield listener


def start(systemd, behaviour):
    address = "@" + systemd.getsockname()[1:].decode()
    env = os.environ | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000"}
    return subprocess.Popen([sys.executable, "-c", SERVICE, behaviour], env=env)


def test_it_says_ready_then_feeds_the_watchdog_and_stops_cleanly(systemd):
    with start(systemd, "run") as service:
        try:
            assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", *[b"WATCHDOG=1"] * 2]
        finally:
            service.terminate()
    assert service.returncode == 0


def test_one_that_cannot_start_is_never_ready(systemd):
    assert start(systemd, "fail").wait() == 1
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(99)


def test_under_the_watchers_unit_an_mps_daemon_gets_its_own_scope(site, tmp_path, monkeypatch):
    site.install("gpu01")
    unit = site.read("/etc/systemd/system/colo-watcher.service")
    for name, value in re.findall(r"^Environment=(\w+)=(.*)", unit, re.M):
        monkeypatch.setenv(name, value)
    (tmp_path / "systemd-run").write_text('#!/bin/sh\necho "asked for $*"\nexit 1\n')
    (tmp_path / "systemd-run").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)  # a full path might be too long for MPS
    with pytest.raises(ColoError, match=r"asked for --scope .* mps-control -d"):
        MpsDaemon("mps-control", Path("mps"), "", os.getuid()).launch()
