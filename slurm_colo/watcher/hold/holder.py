"""Pausing one job's GPU processes, and counting for how long."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from slurm_colo.watcher.hold.signals import Hold, Process

log = logging.getLogger(__name__)

RESPITE_S = 30.0  # Slurm's default KillWait
_RECENT_S = 30.0


class Pauser:
    def __init__(self, job_id: int, job_of: Callable[[int], int | None]) -> None:
        self._job_id = job_id
        self._job_of = job_of
        self._processes: dict[int, Process] = {}
        self._spared_until_s = -math.inf
        self._paused_s = 0.0
        self._held_since_s: float | None = None
        self._history: deque[tuple[float, float]] = deque()  # (time, paused_s)
        self._complained = False

    @property
    def holding(self) -> bool:
        return self._held_since_s is not None

    @property
    def paused_s(self) -> float:
        since_s = self._held_since_s
        return self._paused_s + (0.0 if since_s is None else time.monotonic() - since_s)

    @property
    def paused_pct(self) -> float:
        """Over the last half minute."""
        if not self._history:
            return 0.0
        then_s, paused_s = self._history[0]
        return min(100.0, 100 * (self.paused_s - paused_s) / max(time.monotonic() - then_s, 1e-3))

    def track(self, pids: frozenset[int]) -> None:
        """Make these the processes to pause. Any others are resumed."""
        for pid, process in list(self._processes.items()):
            if pid not in pids or not process.alive:
                self._processes.pop(pid).close()
        for pid in pids - self._processes.keys():
            self._adopt(pid)
        self._count()
        now_s = time.monotonic()
        self._history.append((now_s, self.paused_s))
        while self._history[0][0] < now_s - _RECENT_S:
            self._history.popleft()

    def pause(self) -> None:
        if time.monotonic() >= self._spared_until_s:
            for process in self._processes.values():
                process.stop()
            self._count()

    def resume(self) -> None:
        if self.holding:
            self._settle(Process.resume)

    def check(self) -> None:
        """Notice what others did to the processes that we hold."""
        self._settle(Process.check)

    def spare(self, duration_s: float) -> None:
        """Resume, and don't pause again for so long."""
        self._spared_until_s = max(self._spared_until_s, time.monotonic() + duration_s)
        self.resume()

    def close(self) -> None:
        self.track(frozenset())

    def _settle(self, action: Callable[[Process], Hold]) -> None:
        holds = [action(process) for process in self._processes.values() if process.held]
        self._count()
        if Hold.BROKEN in holds:
            log.info("job %d: resumed by another; not pausing for %g s", self._job_id, RESPITE_S)
            self.spare(RESPITE_S)

    def _adopt(self, pid: int) -> None:
        try:
            process = Process(pid)
        except (FileNotFoundError, ProcessLookupError):
            return
        except OSError as error:
            if not self._complained:
                log.warning("job %d: cannot pause process %d: %s", self._job_id, pid, error)
            self._complained = True
            return
        # Asked with the handle open, the answer is about this process and no heir of its pid.
        if self._job_of(pid) == self._job_id and process.alive:
            self._processes[pid] = process
        else:
            process.close()

    def _count(self) -> None:
        holding = any(process.held for process in self._processes.values())
        if holding != self.holding:
            self._paused_s = self.paused_s
            self._held_since_s = time.monotonic() if holding else None
