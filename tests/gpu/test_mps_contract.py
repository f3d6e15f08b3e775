"""What we rely on in nvidia-cuda-mps-control, held against NVIDIA's own and the emulator's.

NVIDIA's tool and daemon need neither a GPU nor root. Its server does, so here that never starts.
"""

import os
import platform
import shlex
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
from sandbox.emulator.rig import CONTROL, UUIDS, Rig, wait_for

from slurm_colo.gpu import mps
from slurm_colo.gpu.mps import AbsentError, BusyError, HungError, MpsDaemon, ServerError
from slurm_colo.model import ColoError
from slurm_colo.sandbox import debian, releases

PACKAGE = "nvidia-cuda-mps"
QUERY = "get_default_active_thread_percentage"


def unpack_nvidia(keys, work, _):
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME")
    source = f"deb [signed-by={keys}/debian-archive-keyring.gpg] {releases.mirror()} {suite}"
    archives = debian.download([PACKAGE], work, f"{source} main non-free")
    debian.extract([path for path in archives if path.name.startswith(PACKAGE)], work / "root")


@pytest.fixture(scope="module")
def nvidia():
    try:
        keys = debian.unpack("keyring", ["debian-archive-keyring"]) / "usr/share/keyrings"
        root = debian.cached(PACKAGE, PACKAGE, partial(unpack_nvidia, keys))
    except (debian.UnpackError, ColoError, OSError) as error:
        pytest.skip(f"Debian's non-free {PACKAGE} is not to be had here: {error}")
    return root / "usr/bin/nvidia-cuda-mps-control"


class Tool:
    def __init__(self, rig, command):
        self.rig, self.program = rig, rig.folder / "tool"
        variables = f"COLO_EMULATOR={rig.folder} SLURMD_NODENAME=n1"
        self.program.write_text(f'#!/bin/sh\n{variables} exec {shlex.join(command)} "$@"\n')
        self.program.chmod(0o755)
        self.daemon = self.daemon_in(rig.pipe)

    def daemon_in(self, directory):
        return MpsDaemon(str(self.program), directory, UUIDS[0], os.geteuid())

    def run(self, text="", *flags, **env):
        env = self.rig.env | {"CUDA_MPS_LOG_DIRECTORY": str(self.rig.pipe)} | env
        with (self.rig.folder / "output").open("w+") as output:
            pipes = {"stdout": output, "stderr": output}
            done = subprocess.run([self.program, *flags], input=text.encode(), env=env, **pipes)
            output.seek(0)
            return done.returncode, output.read().splitlines()

    def give_server(self, script):
        """What NVIDIA's daemon will run as its server."""
        path = self.rig.folder / "nvidia-cuda-mps-server"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    @contextmanager
    def caller(self, command):
        """Another process, which sends this and stays on the line."""
        log = self.rig.pipe / "control.log"
        before = log.read_text().count(f"Cmd:{command}")
        with subprocess.Popen([self.program], stdin=subprocess.PIPE, env=self.rig.env) as process:
            try:
                os.write(process.stdin.fileno(), f"{command}\n".encode())
                wait_for(lambda: log.read_text().count(f"Cmd:{command}") > before)
                yield process
            finally:
                process.kill()


@pytest.fixture(params=["nvidia", "emulator"])
def tool(request, monkeypatch):
    real = request.param == "nvidia"
    command = [str(request.getfixturevalue("nvidia"))] if real else [sys.executable, *CONTROL]
    with Rig() as rig:
        monkeypatch.setenv("PATH", f"{rig.folder}:{os.environ['PATH']}")
        monkeypatch.setattr(mps, "_BUSY_S", 0.5)
        tool = Tool(rig, command)
        tool.real = real
        tool.give_server("exit 1")
        rig.set_faults("no-server driver-535")
        yield tool
        tool.daemon.stop()


def test_replies(tool):
    assert tool.run("ps\n") == (1, ["Cannot find MPS control daemon process"])
    tool.daemon.launch()
    assert tool.run("", "-d") == (1, ["An instance of this daemon is already running"])
    dialogue = {
        "get_server_list": [],
        QUERY: ["100.0"],
        "set_default_active_thread_percentage 25": ["25.0"],
        "set_default_active_thread_percentage 250": ["25.0"],
        "set_default_device_pinned_mem_limit 0 8G": [],
        "get_default_device_pinned_mem_limit 0": ["8G"],
        "ps": ["Server not found"],
        "get_client_list 12": ["Server 12 not found"],
        "terminate_client 12 1": ["Server 12 not found", "Server 12 not found!", "1"],
        "dance 12": ['Unknown command "dance"'],
    }
    replies = [line for reply in dialogue.values() for line in reply]
    assert tool.run("".join(f"{command}\n" for command in dialogue)) == (0, replies)
    by_driver = (0, ['Unknown command "get_server_status"']), (0, ["Server 12 not found"])
    assert tool.run("get_server_status 12\n") in by_driver


def test_a_daemon_from_launch_to_stop(tool):
    assert isinstance(tool.daemon.problem(), AbsentError)
    tool.daemon.launch()
    assert tool.daemon.clients() == {}
    tool.daemon.stop()
    assert not tool.rig.pipe.exists()
    assert not tool.daemon.answers()


def test_a_busy_daemons_silence_is_neither_an_empty_list_nor_a_crash(tool):
    tool.daemon.launch()
    with tool.caller("ps") as caller:
        wait_for(lambda: tool.run(f"{QUERY}\n") == (0, []))
        with pytest.raises(BusyError):
            tool.daemon.end_clients({os.getpid()})
        assert isinstance(tool.daemon.problem(), BusyError)
        assert not tool.daemon.hang_up_on([os.getpid()])
        assert tool.daemon.hang_up_on([caller.pid])
        caller.wait()
        wait_for(tool.daemon.answers)


def test_a_daemon_whose_server_cannot_start_is_not_left_to_fail_jobs(tool):
    tool.daemon.launch()
    assert isinstance(tool.daemon.problem(), ServerError)
    tool.daemon.stop()
    with pytest.raises(ServerError, match="server cannot start"):
        tool.daemon.start()
    assert not tool.daemon.answers()


@pytest.mark.parametrize("tool", ["nvidia"], indirect=True)
def test_the_server_can_find_the_drivers_files(tool, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/driver/lib")
    tool.give_server(f'echo "$LD_LIBRARY_PATH $PATH" > {tool.rig.folder}/seen; exit 1')
    with pytest.raises(ServerError):
        tool.daemon.start()
    libraries, path = (tool.rig.folder / "seen").read_text().strip().split(maxsplit=1)
    assert (libraries, path.split(":")[-1]) == ("/opt/driver/lib", "/usr/sbin")


def test_a_daemon_that_waits_to_quit_keeps_every_caller_waiting(tool, monkeypatch):
    tool.rig.set_faults("driver-535")
    tool.give_server("exec sleep 600")
    tool.daemon.launch()
    assert tool.run(f"start_server -uid {os.geteuid()}\nget_server_list\n")[1]
    if not tool.real:
        tool.rig.job("train --seconds 600")
    assert tool.daemon.problem() is None  # and so without get_server_status
    monkeypatch.setattr(mps, "_CALL_S", 2)
    with tool.caller("quit") as caller:
        wait_for(lambda: isinstance(tool.daemon.problem(), BusyError))
        assert caller.poll() is None
    wait_for(lambda: isinstance(tool.daemon.problem(), HungError))


def test_the_longest_pipe_directory(tool):
    longest = tool.rig.folder / ("p" * (mps.MAX_DIRECTORY_BYTES - len(str(tool.rig.folder)) - 1))
    tool.daemon = tool.daemon_in(longest)
    tool.daemon.launch()
    assert tool.daemon.answers()
    too_long = longest.with_name(f"{longest.name}p")
    too_long.mkdir()
    variables = {f"CUDA_MPS_{kind}_DIRECTORY": str(too_long) for kind in ("PIPE", "LOG")}
    try:
        tool.run("", "-d", **variables)
        assert tool.run(f"{QUERY}\n", **variables)[1] != ["100.0"]
    finally:
        tool.daemon_in(too_long).stop()


def test_the_log_is_kept_short(tool, monkeypatch):
    monkeypatch.setattr(mps, "MAX_LOG_BYTES", 2000)
    tool.daemon.launch()
    log = tool.rig.pipe / "control.log"
    tool.run(f"{QUERY}\n" * 100)
    wait_for(lambda: log.read_text().count(QUERY) > 100)  # it is written a little later
    tool.daemon.trim_logs()
    assert tool.daemon.answers()
    wait_for(lambda: QUERY in log.read_text())
    assert log.stat().st_size < 2000
