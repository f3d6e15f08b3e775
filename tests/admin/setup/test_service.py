"""What a service tells systemd."""

import os
import socket
import subprocess
import sys

import pytest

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
