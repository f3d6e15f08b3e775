"""What keeps a sandbox's start reliable, tested without Slurm."""

import shutil
import signal
import socket
import subprocess
import sys
from itertools import islice

import msgspec
import pytest

from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.traffic import free_ports


def test_a_pid_file_names_its_daemon_from_the_moment_it_exists(tmp_path):
    for folder in ("etc", "log", "run"):
        (tmp_path / folder).mkdir()
    sleeper = supervisor.Daemon("sleeper", [shutil.which("sleep"), "300"], {})
    supervisor.daemons_file(tmp_path).write_bytes(msgspec.json.encode([sleeper]))
    file = supervisor.pid_file(tmp_path, sleeper.name)
    with subprocess.Popen([sys.executable, "-m", supervisor.__name__, tmp_path]) as parent:
        try:
            for _ in range(200):
                while not file.exists():  # a pause would step over the moment in question
                    assert parent.poll() is None
                daemon = supervisor.running(tmp_path, sleeper.name)
                assert daemon
                daemon.kill()
                file.unlink()
                parent.send_signal(signal.SIGHUP)
        finally:
            parent.terminate()


def test_sandboxes_that_start_together_get_different_ports():
    ports = [port for _ in range(2) for port in islice(free_ports(), 300)]
    assert len(set(ports)) == len(ports)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_a_host_without_a_network_is_told_what_slurm_needs(tmp_path):
    offline = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*offline, "true"]).returncode:
        pytest.skip("this host allows no network namespace")
    up = [sys.executable, "-m", "slurm_colo", "sandbox", "up", tmp_path]
    done = subprocess.run([*offline, *up], capture_output=True, text=True)
    assert done.returncode
    assert "ip address add 127.0.0.2/8 dev lo" in done.stderr
    assert not list(tmp_path.iterdir())
