"""One GPU's controller, run against the clock and real processes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from slurm_colo.control import Controller
from slurm_colo.watcher.slo.pauser import Pauser

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0  # for each setting of each job


class GpuLoop:
    def __init__(self, controller: Controller, before_pause: Callable[[], None]) -> None:
        self.controller = controller
        self.trainers: dict[int, Pauser] = {}
        self.slo_uids: dict[int, int] = {}  # by job
        self.threads_pct: int | None = None  # the controller's advice
        self._before_pause = before_pause
        self._timer: asyncio.TimerHandle | None = None
        self._logged_s: dict[tuple[int, str], float] = {}

    def decide(self) -> None:
        """Ask the controller and do as it says. Call this after telling it anything."""
        try:
            decision = self.controller.decide(time.monotonic())
        except Exception:
            self._resume()  # or a fault in the controller would leave training stopped
            raise
        self.threads_pct = decision.threads_pct
        if decision.paused:
            self._before_pause()
            for pauser in self.trainers.values():
                pauser.pause()
        else:
            self._resume()
        if self.slo_uids and self.trainers:
            self._wake_by(decision.next_s)

    def remove(self, job_id: int) -> None:
        self.controller.remove(job_id, time.monotonic())
        self.trainers.pop(job_id, None)
        self.slo_uids.pop(job_id, None)
        self._logged_s = {key: at_s for key, at_s in self._logged_s.items() if key[0] != job_id}

    def log_changes(self) -> None:
        """Every change is logged at DEBUG, and the first in any ten seconds at INFO."""
        for change in self.controller.take_changes():
            key, level = (change.job_id, change.setting), logging.DEBUG
            if change.at_s >= self._logged_s.get(key, -math.inf) + _LOG_EVERY_S:
                self._logged_s[key], level = change.at_s, logging.INFO
            log.log(level, "%s", change)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _resume(self) -> None:
        for pauser in self.trainers.values():
            pauser.resume()

    def _wake_by(self, when_s: float) -> None:
        # Waking too early costs one more decision, which is cheaper than moving the timer always.
        if not self._timer or when_s < self._timer.when():
            self.close()
            self._timer = asyncio.get_running_loop().call_at(when_s, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self.decide()
