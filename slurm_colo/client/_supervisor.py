"""`colo exec`: runs a command, restarts it at a new thread percentage, and ends it safely."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

from slurm_colo.client._link import MAX_MESSAGE_BYTES, Link

THREADS_VARIABLE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_RELAYED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_RELAYED, signal.SIGTERM}
_POLL_S = 0.1
_SI_KERNEL = 0x80
_CAUGHT = re.compile(rb"\nSigCgt:\t([0-9a-f]+)")
_ADVICE_WAIT_S = 1.0
_LOOK_S = 5.0  # for a checkpoint handler, which a command may set late
_MPS_WAIT_S = 8.0


@dataclass(frozen=True)
class Rules:
    checkpoint_signal: signal.Signals
    checkpoint_wait_s: float
    term_wait_s: float
    ignore_term: bool  # start the command with SIGTERM ignored, until it sets a handler


def tracked_by_cgroup() -> bool:
    """With proctrack/cgroup, Slurm sends SIGTERM to a step's tasks and not to their children."""
    with suppress(OSError):
        pattern = r"^(0:|\d+:freezer):.*slurm.*/step_"
        return bool(re.search(pattern, Path("/proc/self/cgroup").read_text(), re.MULTILINE))
    return False


def warn_if_under_a_shell() -> None:
    """Slurm ends the job as soon as SIGTERM has killed its script, without waiting for us."""
    with suppress(psutil.Error):
        parents = psutil.Process().parents()
        above = list(takewhile(lambda parent: parent.name() != "slurmstepd", parents))
        mortal = above != parents and not all(_catches(parent, signal.SIGTERM) for parent in above)
        if mortal or (above and tracked_by_cgroup()):
            _say(
                "under a shell, `colo exec` may be too late to keep scancel from harming this "
                "GPU's other jobs; write `exec colo exec` or `srun colo exec`"
            )


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"colo: {text}", file=sys.stderr, flush=True)


def _catches(process: psutil.Process, signum: int) -> bool:
    with suppress(OSError):
        if match := _CAUGHT.search(Path(f"/proc/{process.pid}/status").read_bytes()):
            return bool(int(match[1], 16) >> (signum - 1) & 1)
    return False


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: Sequence[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


class _Command:
    """One launch of the user's command, with its descendants."""

    def __init__(self, argv: Sequence[str], threads_pct: int, ignore_term: bool) -> None:
        defaults = [signal.SIGPIPE, signal.SIGXFSZ]  # Python ignores these
        pid = os.posix_spawnp(
            argv[0],
            list(argv),
            os.environ | {THREADS_VARIABLE: str(threads_pct)},
            setsigmask=(),
            setsigdef=defaults if ignore_term else [*defaults, signal.SIGTERM],
        )
        self.threads_pct = threads_pct
        self.root = psutil.Process(pid)
        self._family = [self.root]
        self._status: int | None = None

    def poll(self) -> int | None:
        """The exit status, as a shell gives it."""
        if self._status is None:
            pid, status = os.waitpid(self.root.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._status = code if code >= 0 else 128 - code
        return self._status

    def family(self) -> list[psutil.Process]:
        """Its living processes, parents first, with those seen earlier and since orphaned."""
        with suppress(psutil.Error):
            self._family += self.root.children(recursive=True)
        self._family = list(filter(_alive, dict.fromkeys(self._family)))
        return self._family

    def handlers(self, signum: int) -> list[psutil.Process]:
        """The topmost processes that catch the signal. Any others it would kill."""
        if _catches(self.root, signum):
            return [self.root]
        catchers = {process for process in self.family() if _catches(process, signum)}
        with suppress(psutil.Error):
            return [process for process in catchers if catchers.isdisjoint(process.parents())]
        return []


class Supervisor:
    def __init__(self, argv: Sequence[str], rules: Rules) -> None:
        self._argv = argv
        self._rules = rules
        self._link = Link()
        given = os.environ.get(THREADS_VARIABLE, "")
        self._wanted_pct = int(given) if re.fullmatch("[1-9][0-9]?", given) else 100
        self._answers: dict[str, list[str]] = {}  # the watcher's latest of each kind
        self._command: _Command | None = None
        self._told_to_end = False

    def run(self) -> int:
        """Returns the command's exit status. Raises OSError if it can't be started."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # to hand down; blocked, it still reaches us
        self._announce(self._wanted_pct, can_restart=False)
        self._wait(_ADVICE_WAIT_S, lambda: "threads" in self._answers or not self._link.connected)
        while not self._told_to_end:
            self._command = _Command(self._argv, self._wanted_pct, self._rules.ignore_term)
            if not self._watch(self._command):
                return self._end(self._command)
            self._stop(self._command, self._rules.checkpoint_signal)
        return 128 + signal.SIGTERM

    def _watch(self, command: _Command) -> bool:
        """True when the command should restart; False when it, or the job, is ending."""
        checkpoint, can_restart = self._rules.checkpoint_signal, False
        warned_pct, look_at_s = command.threads_pct, 0.0
        while command.poll() is None and not self._told_to_end:
            differs = self._wanted_pct != command.threads_pct
            if time.monotonic() >= look_at_s or (differs and warned_pct != self._wanted_pct):
                can_restart = bool(command.handlers(checkpoint))
                look_at_s = time.monotonic() + _LOOK_S
                self._announce(command.threads_pct, can_restart)
            if differs and can_restart:
                _say(f"restarting with {self._wanted_pct}% of threads; sending {checkpoint.name}")
                return True
            if differs and warned_pct != self._wanted_pct:
                warned_pct = self._wanted_pct
                _say(f"not restarting with {warned_pct}% of threads: no {checkpoint.name} handler")
            self._listen()
        return False

    def _end(self, command: _Command) -> int:
        status = command.poll()
        return self._stop(command, signal.SIGTERM) if status is None else status

    def _stop(self, command: _Command, signum: signal.Signals) -> int:
        """Let the signal's handlers finish, then end MPS contexts before killing what is left."""
        command.family()
        handlers = command.handlers(signum)
        self._link.send("ending")
        _send(handlers, signum)

        def finished() -> bool:
            return not any(map(_alive, handlers))

        wait_s = self._rules.checkpoint_wait_s
        self._wait(wait_s, lambda: finished() or self._told_to_end, ending=True)
        if self._told_to_end:
            self._wait(self._rules.term_wait_s, finished, ending=True)
        if not finished():
            _say(f"the command did not exit in time after {signum.name}; ending it")
        if handlers:  # a shell around them needs a moment to exit with their status
            self._wait(1.0, lambda: not command.family(), ending=True)
        killed = bool(command.family()) and self._kill(command)
        while (status := command.poll()) is None:
            self._listen()
        return 128 + signum if killed else status

    def _kill(self, command: _Command) -> bool:
        """True if the command itself was still running."""
        running = command.poll() is None
        self._answers.pop("ended", None)
        caller = f"end-clients {os.getpid()}"
        message = " ".join([caller, *(str(process.pid) for process in command.family())])
        if self._link.send(message if len(message) <= MAX_MESSAGE_BYTES else caller):
            self._wait(_MPS_WAIT_S, lambda: "ended" in self._answers, ending=True)
        if self._answers.get("ended") != ["1"]:
            _say("MPS did not confirm the end of the command's GPU work; killing it all the same")
        _send(command.family(), signal.SIGKILL)
        return running

    def _announce(self, threads_pct: int, can_restart: bool) -> None:
        greeting = f"supervise {threads_pct} {can_restart:d}"
        if greeting != self._link.greeting:
            self._link.greeting = greeting
            self._link.send(greeting)

    def _wait(self, wait_s: float, done: Callable[[], bool], ending: bool = False) -> None:
        deadline_s = time.monotonic() + wait_s
        while not done() and time.monotonic() < deadline_s:
            if ending:
                self._link.send("ending")
            self._listen()

    def _listen(self) -> None:
        """Take one signal, or else sleep a moment, and then the watcher's messages."""
        # With a timeout, Python 3.11 makes up a signal if we are suspended for longer than that.
        if not (info := signal.sigtimedwait(_AWAITED, 0)):
            time.sleep(_POLL_S)
        elif info.si_signo == signal.SIGTERM:
            self._told_to_end = True
        elif self._command and info.si_code != _SI_KERNEL:  # a terminal signals the command too
            _send(self._command.handlers(info.si_signo) or [self._command.root], info.si_signo)
        while words := self._link.receive():
            self._answers[words[0]] = words[1:]
            if words[0] == "threads" and words[1:] and words[1].isdecimal():
                self._wanted_pct = int(words[1])
