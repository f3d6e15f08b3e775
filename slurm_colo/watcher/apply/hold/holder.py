"""Holding a job back and letting it go. Nothing else does either."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from slurm_colo.config.control import ControlSettings
from slurm_colo.slo.pause_budget import PauseBudget
from slurm_colo.watcher.alarm import Alarm
from slurm_colo.watcher.apply.hold.base import Hold, Method
from slurm_colo.watcher.apply.hold.failsafe import Watchdog
from slurm_colo.watcher.apply.hold.signals import Signals

log = logging.getLogger(__name__)

HUNG_S = 12.0
RESPITE_S = 30.0  # Slurm's default KillWait
_PATROL_S = 0.1
_RECENT_S = 30.0


class HeldTime(Struct):
    """Saved in the job's record."""

    held_s: float = 0.0
    credited_min: int = 0  # added to its time limit in return
    for_memory: bool = False  # some of that it waited for memory that was being swapped


class Patrol:
    """Looks after a node's holds. If the event loop stalls during one, the process is killed."""

    def __init__(self) -> None:
        self.until_s = math.inf  # no hold lasts beyond this
        self._holders: set[Holder] = set()
        self._watchdog = Watchdog(HUNG_S)
        self._alarm = Alarm(self._go_round)

    def watch(self, holder: "Holder") -> None:
        if not self._holders:
            self._carry_on()
        self._holders.add(holder)

    def close(self) -> None:
        self._alarm.cancel()
        self._watchdog.close()

    def _carry_on(self) -> None:
        self._watchdog.feed()
        self._alarm.ring_by(asyncio.get_running_loop().time() + _PATROL_S)

    def _go_round(self) -> None:
        for holder in list(self._holders):
            holder.check()
        self._holders = {holder for holder in self._holders if holder.holding}
        if self._holders:
            self._carry_on()
        else:
            self._watchdog.call_off()


class Holder:
    """Holds one job's GPU processes while there is a reason to, within the job's pause budget."""

    def __init__(
        self,
        job_id: int,
        job_of: Callable[[int], int | None],
        time_held: HeldTime,
        settings: ControlSettings,
        patrol: Patrol,
        method: Callable[[int], Method] = Signals,
    ) -> None:
        self._job_id, self._job_of = job_id, job_of
        self._time_held, self._patrol, self._method = time_held, patrol, method
        self._budget = PauseBudget(settings)
        self._alarm = Alarm(self._act)
        self._reasons: set[str] = set()
        self._processes: dict[int, Method] = {}
        self._spared_until_s = -math.inf
        self._counted_s: float | None = None  # while it holds: up to when that is counted
        self._history: deque[tuple[float, float]] = deque()  # (time, held_s)
        self._complained = False

    @property
    def holding(self) -> bool:
        return self._counted_s is not None

    @property
    def held_s(self) -> float:
        self._count()
        return self._time_held.held_s

    @property
    def held_pct(self) -> float:
        """Over the last half minute."""
        if not self._history:
            return 0.0
        then_s, held_s = self._history[0]
        return min(100.0, 100 * (self.held_s - held_s) / max(time.monotonic() - then_s, 1e-3))

    def track(self, pids: frozenset[int]) -> None:
        """Make these the processes to hold. Any others are released."""
        for pid, process in list(self._processes.items()):
            if pid not in pids or not process.alive:
                self._processes.pop(pid).close()
        for pid in pids - self._processes.keys():
            self._adopt(pid)
        now_s = time.monotonic()
        self._history.append((now_s, self.held_s))
        while self._history[0][0] < now_s - _RECENT_S:
            self._history.popleft()

    def hold(self, reason: str) -> None:
        self._reasons.add(reason)
        self._act()

    def release(self, reason: str) -> None:
        """The job runs again once no reason is left."""
        if reason in self._reasons:
            self._reasons.remove(reason)
            self._act()

    def spare(self, duration_s: float) -> None:
        """Let it run for so long, whatever the reasons."""
        self._spared_until_s = max(self._spared_until_s, time.monotonic() + duration_s)
        self._act()

    def check(self) -> None:
        """Notice what others did to the processes that we hold."""
        self._settle([process.check() for process in self._processes.values() if process.held])
        if time.monotonic() >= self._patrol.until_s:
            self._act()

    def close(self) -> None:
        self._alarm.cancel()
        self.track(frozenset())

    def _act(self) -> None:
        now_s = time.monotonic()
        wanted = bool(self._reasons) and self._spared_until_s <= now_s < self._patrol.until_s
        self._alarm.ring_by(self._budget.apply(wanted, now_s))
        processes = self._processes.values()
        if self._budget.paused:
            self._patrol.watch(self)
            self._settle([process.engage() for process in processes if not process.held])
        else:
            self._settle([process.release() for process in processes if process.held])

    def _settle(self, holds: list[Hold]) -> None:
        self._count()
        if Hold.BROKEN in holds and time.monotonic() >= self._spared_until_s:
            log.info("job %d: signalled by another; not pausing for %g s", self._job_id, RESPITE_S)
            self.spare(RESPITE_S)

    def _adopt(self, pid: int) -> None:
        try:
            process = self._method(pid)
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
        now_s = time.monotonic()
        if self._counted_s is not None:
            self._time_held.held_s += now_s - self._counted_s
        self._counted_s = now_s if any(p.held for p in self._processes.values()) else None
