"""The faults of the chaos run. Each is a context: the fault holds inside it, and is then undone."""

import random
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

from slurm_colo.lab.sandbox import supervisor
from slurm_colo.lab.sandbox.lifecycle import Sandbox

_POOL_NODES = ("n1", "n2")


def processes(sandbox: Sandbox, word: str = "") -> list[psutil.Process]:
    """The sandbox's own processes that have this in their command line."""
    parent = supervisor.running(sandbox.folder, "supervisor")
    found = []
    for process in parent.children(recursive=True) if parent else []:
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


class Faults:
    def __init__(self, sandbox: Sandbox, rng: random.Random, spared: set[str]) -> None:
        """`spared`: jobs that no fault aims at, so that they keep training paused to the end."""
        self._sandbox, self._rng, self._spared = sandbox, rng, spared
        self.kinds: dict[str, Callable[[], AbstractContextManager[None]]] = {
            "dispatcher killed": lambda: self._daemon("dispatcher", signal.SIGKILL),
            "watcher killed": lambda: self._daemon(f"watcher-{self._node()}", signal.SIGKILL),
            "watcher hung": lambda: self._daemon(f"watcher-{self._node()}", signal.SIGSTOP),
            "slurmctld restarted": lambda: self._daemon("slurmctld", signal.SIGTERM),
            "restore": self._restore,
            "node drained": self._drain,
            "job cancelled": lambda: self._job("PD,R", "scancel"),
            "job held": lambda: self._job("PD", "scontrol hold", "scontrol release"),
            "job suspended": lambda: self._job("R", "scontrol suspend", "scontrol resume"),
            "MPS killed": self._kill_mps,
            "MPS cannot start": lambda: self._device("no-start"),
            "MPS fault": lambda: self._device("fault-on-kill"),
            "GPU lost": lambda: self._device(f"lost-{rng.randrange(4)}"),
        }

    def _node(self) -> str:
        return self._rng.choice(_POOL_NODES)

    @contextmanager
    def _daemon(self, name: str, number: int) -> Iterator[None]:
        found = supervisor.running(self._sandbox.folder, name)
        if found:
            found.send_signal(number)
        yield
        if found and number != signal.SIGSTOP:
            supervisor.end([found], grace_s=30)
        elif found:
            with suppress(psutil.Error):
                found.resume()
        self._sandbox.up()

    @contextmanager
    def _restore(self) -> Iterator[None]:
        with self._daemon("dispatcher", signal.SIGKILL):
            yield
            self._sandbox.run("colo", "restore")

    @contextmanager
    def _drain(self) -> Iterator[None]:
        update = "scontrol", "update", f"NodeName={self._node()}"
        self._sandbox.run(*update, "State=DRAIN", "Reason=chaos")
        yield
        self._sandbox.run(*update, "State=RESUME")

    @contextmanager
    def _job(self, states: str, command: str, undo: str | None = None) -> Iterator[None]:
        listed = self._sandbox.run("squeue", "-hr", "-p", "colo", "-t", states, "-o", "%i").stdout
        jobs = sorted(set(listed.split()) - self._spared)
        job = self._rng.choice(jobs) if jobs else None
        if job:
            self._sandbox.run(*command.split(), job)
        yield
        if job and undo:
            self._sandbox.run(*undo.split(), job)

    @contextmanager
    def _kill_mps(self) -> Iterator[None]:
        # On n2 only: the spared jobs, on n1, would die with their daemon.
        for process in processes(self._sandbox, "mps_control -d"):
            with suppress(psutil.Error):
                if process.environ().get("SLURMD_NODENAME") == "n2":
                    process.kill()
                    break
        yield

    @contextmanager
    def _device(self, word: str) -> Iterator[None]:
        node = "n2" if word == "fault-on-kill" else self._node()
        file = self._sandbox.folder / f"run/{node}.faults"
        file.write_text(word)
        yield
        file.unlink()
