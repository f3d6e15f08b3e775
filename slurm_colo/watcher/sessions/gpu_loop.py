"""One GPU's controller, run against the clock and real processes."""

import logging
import math
import time
from collections.abc import Callable

from slurm_colo.slo import Change, Controller
from slurm_colo.watcher.alarm import Alarm

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0


class GpuLoop:
    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.trainers: dict[int, Callable[[], None]] = {}  # by job: called after each decision
        self.slo_servers: dict[int, str] = {}  # by job: its MPS server
        self.slo_users: dict[int, int] = {}  # by job: its uid
        self.closed_by: set[int] = set()  # protected trainers that are not in a bubble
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
                log.exception("the controller for jobs %s failed", sorted(self.slo_servers))
            self._failed = True
        for follow in self.trainers.values():
            follow()
        if self.slo_servers and self.trainers:
            self._alarm.ring_by(next_s)

    def close_for(self, job_id: int, closed: bool) -> None:
        if closed != (job_id in self.closed_by):
            self.closed_by ^= {job_id}
            for follow in self.trainers.values():
                follow()

    def remove(self, job_id: int) -> None:
        self.controller.remove(job_id, time.monotonic())
        self.trainers.pop(job_id, None)
        self.slo_servers.pop(job_id, None)
        self.slo_users.pop(job_id, None)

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
