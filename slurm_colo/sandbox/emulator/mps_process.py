"""The emulated MPS control daemon as a process: its files, its sockets and its end."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn, TextIO

from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.mps import Daemon, Log, parse_percent

_PID_FILE = "nvidia-cuda-mps-control.pid"
_FILES = "log", _PID_FILE  # it leaves its sockets behind
_MAX_DIRECTORY_BYTES = 87


def start(detach: bool, multiuser: bool) -> None:
    """With `detach`, returns once the daemon listens and its pid is on file."""
    node = wire.connect_to_node()
    uuids = wire.visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), node.ask(op="list")["uuids"])
    ceiling_pct = parse_percent(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100"))
    if "no-start" in wire.faults(wire.node_socket()):
        raise wire.EmulatorError("Failed to start the MPS control daemon (emulated fault)")
    folder = wire.mps_directory("PIPE")
    if len(os.fsencode(folder)) > _MAX_DIRECTORY_BYTES:
        raise wire.EmulatorError(f"The pipe directory {folder} is too long")
    try:
        lock, listeners = _claim(folder)
        log = Log(wire.mps_directory("LOG"), echo=not detach)
        daemon = Daemon(uuids, ceiling_pct, multiuser, log)  # while its errors can still be seen
        pid = os.fork() if detach else os.getpid()
        if pid:
            (folder / _PID_FILE).write_text(f"{pid}\n")
    except OSError as error:
        raise wire.EmulatorError(f"Cannot use the pipe directory {folder}: {error}") from error
    if detach and pid:
        return
    if detach:
        _leave_caller()
    log.write("control", f"Starting control daemon using socket {folder / 'control'}")
    _Process(daemon, folder, lock).serve(listeners, node)


def _claim(folder: Path) -> tuple[TextIO, list[socket.socket]]:
    """Take the pipe directory, over whatever a crashed daemon left there."""
    folder.mkdir(exist_ok=True)
    lock = (folder / "control_lock").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise wire.EmulatorError("An instance of this daemon is already running") from None
    _remove_files(folder)
    os.mkfifo(folder / "log")
    listeners = [wire.listen(folder / "control"), wire.listen(folder / "control_privileged", 0o700)]
    return lock, listeners


def _remove_files(folder: Path) -> None:
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)


def _leave_caller() -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)


class _Process:
    def __init__(self, daemon: Daemon, folder: Path, lock: TextIO) -> None:
        self._daemon = daemon
        self._folder = folder
        self._lock = lock
        self._one_caller = threading.Lock()
        self._exiting = threading.Lock()

    def serve(self, listeners: list[socket.socket], node: wire.Channel) -> NoReturn:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: sys.exit())
        try:
            # The node sends nothing more, so its socket is readable only once it has gone.
            while node.socket not in (ready := select.select([node.socket, *listeners], [], [])[0]):
                for listener in ready:
                    channel = wire.Channel(listener.accept()[0])
                    threading.Thread(target=self._converse, args=[channel]).start()
        finally:
            self._exit()

    def _converse(self, channel: wire.Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(OSError, ValueError, KeyError):
            try:
                request = channel.receive()
                if "session" in request:
                    self._host_caller(channel)
                else:
                    self._host_client(channel, request)
            except wire.EmulatorError as error:
                channel.send(error=str(error))

    def _host_client(self, channel: wire.Channel, request: wire.Message) -> NoReturn:
        """A client keeps this connection open for as long as it lives."""
        _hang_while("hang")
        pid, uid = wire.peer(channel.socket)
        with self._daemon.attach(pid, uid, lambda: channel.ready(0), **request) as grant:
            channel.send(**grant)
            while True:
                channel.receive()

    def _host_caller(self, channel: wire.Channel) -> None:
        """One at a time, until it hangs up. Any other is dropped without a word."""
        _hang_while("hang")
        if "refuse" in wire.faults(wire.node_socket()):
            raise wire.EmulatorError("Cannot send command to MPS control daemon process")
        if not self._one_caller.acquire(timeout=0.1):  # the one before may have just left
            return
        try:
            lines: list[str] = []
            while True:
                channel.send(lines=lines, quitting=self._daemon.quitting)
                lines = self._run(channel.receive()["command"])
        finally:
            self._one_caller.release()

    def _run(self, words: list[str]) -> list[str]:
        _hang_while("hang")
        self._daemon.log.write("control", f"Cmd:{' '.join(words)}")
        match words:
            case ["quit", *option]:
                given = option[:1] == ["-t"] and option[-1].isdecimal()
                timeout_s = min(float(option[-1]), threading.TIMEOUT_MAX) if given else None
                self._daemon.quitting = True
                threading.Thread(target=self._quit, args=[timeout_s]).start()
                return []
            case ["terminate_client", *_]:
                _hang_while("hang-terminate")
        return self._daemon.command(words)

    def _quit(self, timeout_s: float | None) -> NoReturn:
        self._daemon.drain(timeout_s)
        self._exit()

    def _exit(self) -> NoReturn:
        """Tidy up before any caller sees its connection close, so that it may start anew."""
        try:
            self._exiting.acquire()
            self._daemon.stop()
            _remove_files(self._folder)
            self._lock.close()
        finally:
            os._exit(0)


def _hang_while(fault: str) -> None:
    while fault in wire.faults(wire.node_socket()):
        time.sleep(0.1)
