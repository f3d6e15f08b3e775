"""Stopping and resuming one process without undoing what anybody else did to it."""

import ctypes
import os
import re
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from slurm_colo.watcher.apply.hold.base import Hold
from slurm_colo.watcher.apply.hold.failsafe import Lifeline

# The kernel escapes line breaks in a process's name, so a job can't forge these lines.
_STATE = re.compile(rb"\nState:\t(.)")
_PENDING = re.compile(rb"\nShdPnd:\t([0-9a-f]+)")
_STATUS_BYTES = 1 << 16  # the list of groups comes before the signals, and can be long
# What a script, Slurm or a person sends to make a program save its work or end.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ENDING_MASK = sum(1 << (signum - 1) for signum in _ENDING)
# conda's Python lacks signal.pidfd_send_signal. Only Alpha and MIPS number the call otherwise.
_PIDFD_SEND_SIGNAL = 424
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long] * 5


class _Status(NamedTuple):
    state: bytes
    pending_mask: int

    @property
    def stopped(self) -> bool:
        return self.state in (b"T", b"t")

    def pending(self, signum: int) -> bool:
        return bool(self.pending_mask >> (signum - 1) & 1)


class Signals:
    """Holds by SIGSTOP, sent through a pidfd. Kernels that are already queued still run.

    If the watcher dies, the kernel sends SIGCONT through a Lifeline.
    """

    def __init__(self, pid: int) -> None:
        """Raises OSError if the process is gone or not ours to signal."""
        self.pid = pid
        self.held = False
        with ExitStack() as stack:
            self._pidfd = os.open(f"/proc/{pid}", os.O_DIRECTORY)  # a pidfd since Linux 5.1
            stack.callback(os.close, self._pidfd)
            self._status_fd = os.open("status", os.O_RDONLY, dir_fd=self._pidfd)
            stack.callback(os.close, self._status_fd)
            self._lifeline = Lifeline(pid)
            stack.callback(self._lifeline.close)
            self.send(0)  # it still lives, so the lifeline is tied to the same process
            self._resources = stack.pop_all()

    @property
    def alive(self) -> bool:
        return self._status() is not None

    def engage(self) -> Hold:
        status = self._status()
        if not status or status.stopped or status.pending(signal.SIGSTOP):
            return Hold.LOST
        if status.pending_mask & _ENDING_MASK:
            return Hold.BROKEN
        self._lifeline.arm()
        self.held = True
        with suppress(ProcessLookupError, PermissionError):
            self.send(signal.SIGSTOP)
        return Hold.KEPT

    def check(self) -> Hold:
        hold = self._hold(self._status())
        if hold is Hold.BROKEN:
            self.release()
        elif hold is Hold.LOST:
            self._let_go()
        return hold

    def release(self) -> Hold:
        status = self._status()
        hold = self._hold(status)
        if status and hold is not Hold.LOST:
            with suppress(ProcessLookupError, PermissionError):
                self.send(signal.SIGCONT)
                if status.pending(signal.SIGTSTP):  # SIGCONT has just discarded it
                    self.send(signal.SIGTSTP)
        self._let_go()
        return hold

    def close(self) -> None:
        if self.held:
            self.release()
        self._resources.close()

    def _hold(self, status: _Status | None) -> Hold:
        if status is None:
            return Hold.LOST
        if status.pending(signal.SIGSTOP):
            # Ours, if it is still on its way. A stopped process has used ours up. The state and
            # the signals are not read in one instant, so look twice.
            again = self._status() if status.stopped else None
            return Hold.LOST if again and again.pending(signal.SIGSTOP) else Hold.KEPT
        if status.pending_mask & _ENDING_MASK:
            return Hold.BROKEN
        return Hold.KEPT if status.stopped or self._any_thread_stopped() else Hold.BROKEN

    def _any_thread_stopped(self) -> bool:
        """Threads stop one by one, and the main thread may be the last."""
        with suppress(OSError):
            for task in Path(f"/proc/{self.pid}/task").iterdir():
                with suppress(OSError):
                    if (task / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t"):
                        return True
        return False

    def _let_go(self) -> None:
        self._lifeline.disarm()
        self.held = False

    def _status(self) -> _Status | None:
        try:
            text = os.pread(self._status_fd, _STATUS_BYTES, 0)
        except OSError:
            return None
        state, pending = _STATE.search(text), _PENDING.search(text)
        return _Status(state[1], int(pending[1], 16) if pending else 0) if state else None

    def send(self, signum: int) -> None:
        if _syscall(_PIDFD_SEND_SIGNAL, self._pidfd, signum, 0, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
