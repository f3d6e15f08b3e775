"""One GPU's controller, run against the clock and real processes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from slurm_colo.control import Change, Controller

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0


class Alarm:
    """Calls `ring` by the earliest time asked for. Ringing early is cheaper than moving a timer."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, when_s: float) -> None:
        if when_s < (self._timer.when() if self._timer else math.inf):
            self.cancel()
            self._timer = asyncio.get_running_loop().call_at(when_s, self._due)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _due(self) -> None:
        self._timer = None
        self._ring()


class GpuLoop:
    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.trainers: dict[int, Callable[[], None]] = {}  # by job: called after each decision
        self.slo_uids: dict[int, int] = {}  # by job
        self.paused = False
        self.threads_pct: int | None = None  # the controller's advice
        self._alarm = Alarm(self.decide)
        self._failed = False
        self._unlogged: dict[tuple[int, str], Change] = {}  # by job and setting
        self._quiet_s: dict[tuple[int, str], float] = {}

    def decide(self) -> None:
        """Ask the controller and do as it says. Call this after telling it anything."""
        try:
            self.paused, self.threads_pct, next_s = self.controller.decide(time.monotonic())
        except Exception:  # it must leave nothing stopped, and the other GPUs under control
            self.paused, next_s = False, math.inf
            if not self._failed:
                log.exception("the controller for jobs %s failed", sorted(self.slo_uids))
            self._failed = True
        for follow in self.trainers.values():
            follow()
        if self.slo_uids and self.trainers:
            self._alarm.ring_by(next_s)

    def remove(self, job_id: int) -> None:
        self.controller.remove(job_id, time.monotonic())
        self.trainers.pop(job_id, None)
        self.slo_uids.pop(job_id, None)

    def log_changes(self) -> None:
        """Of a setting that keeps moving, only the latest change is logged, every ten seconds."""
        self._unlogged |= {(c.job_id, c.setting): c for c in self.controller.take_changes()}
        now_s = time.monotonic()
        self._quiet_s = {key: until_s for key, until_s in self._quiet_s.items() if until_s > now_s}
        for key in [key for key in self._unlogged if key not in self._quiet_s]:
            self._quiet_s[key] = now_s + _LOG_EVERY_S
            log.info("%s", self._unlogged.pop(key))

    def close(self) -> None:
        self._alarm.cancel()
