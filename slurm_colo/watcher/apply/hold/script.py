"""Keeping a batch script at its present line while its steps save their work."""

import signal
from contextlib import ExitStack, suppress
from itertools import takewhile

import psutil

from slurm_colo.watcher.apply.hold.signals import Signals
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.joblog import Script


class FrozenScript(ExitStack):
    """Stops the shells above the script's `srun` commands. Without a script it does nothing."""

    def __init__(self, job: NodeJob, script: Script | None) -> None:
        super().__init__()
        self._sruns: list[psutil.Process] | None = None
        self._shells: list[Signals] = []
        if not script or script.pid not in job.pids:
            return
        with suppress(psutil.Error, OSError):
            top = psutil.Process(script.pid)
            family = [top, *top.children(recursive=True)]
            self._sruns = [each for each in family if _is_srun(each)]
            above = {p for s in self._sruns for p in takewhile(family.__contains__, s.parents())}
            for shell in above.difference(self._sruns):
                self._shells.append(held := Signals(shell.pid))
                self.callback(held.close)
                if shell.is_running():  # so the handle is to that process, and no heir of its pid
                    held.engage()

    @property
    def holds(self) -> bool:
        return bool(self._shells)

    def has_steps(self) -> bool:
        """True if that is not known."""
        return self._sruns is None or any(map(_is_srun, self._sruns))

    def doom(self) -> None:
        """Slurm sends SIGCONT before SIGTERM, and in between a shell could run a line."""
        for shell in self._shells:
            if shell.held:
                with suppress(OSError):
                    shell.send(signal.SIGTERM)


def _is_srun(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "srun" and process.status() != psutil.STATUS_ZOMBIE
    return False
