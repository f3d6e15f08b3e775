"""Two promises that the kernel keeps for us, so that no process stays stopped.

A `Lifeline` resumes a process when the watcher dies. The `Watchdog` turns a watcher that hangs
while it holds a pause into one that dies.
"""

import ctypes
import fcntl
import os
import signal
import socket
import time

_SIGEV_SIGNAL = 0


class Lifeline:
    """While armed, the kernel sends SIGCONT to `pid` if this process ends, however it ends.

    Closing one end of a socket pair raises the I/O signal of the other, and we choose both that
    signal and its receiver. Each end is set up, because either may be closed first.
    """

    def __init__(self, pid: int) -> None:
        self._ends = socket.socketpair()
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)  # binds the process, not its reusable number
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGCONT)

    def arm(self) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def disarm(self) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)

    def close(self) -> None:
        self.disarm()
        for end in self._ends:
            end.close()


class _Sigevent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signo", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_byte * 64),
    )


class Watchdog:
    """Kills this process unless it is fed or called off in time.

    A POSIX timer can send SIGKILL, which also ends a stopped process. alarm() and threads cannot.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_ns = int(patience_s * 1e9)
        self._libc = ctypes.CDLL(None, use_errno=True)
        if not hasattr(self._libc, "timer_create"):  # glibc before 2.34
            self._libc = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = _Sigevent(signo=signal.SIGKILL, notify=_SIGEV_SIGNAL)
        clock = time.CLOCK_MONOTONIC
        if self._libc.timer_create(clock, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), "cannot create the watchdog's timer")

    def feed(self) -> None:
        self._expire_in(self._patience_ns)

    def call_off(self) -> None:
        self._expire_in(0)

    def close(self) -> None:
        self._libc.timer_delete(self._timer)

    def _expire_in(self, delay_ns: int) -> None:
        itimerspec = (ctypes.c_long * 4)(0, 0, *divmod(delay_ns, 10**9))
        self._libc.timer_settime(self._timer, 0, itimerspec, None)
