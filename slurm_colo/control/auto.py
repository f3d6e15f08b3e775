"""The default law."""

import math

from slurm_colo.control.law import Cycle, Law, Training
from slurm_colo.model import Slo


class Auto(Law):
    def __init__(self, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._cycle = Cycle()
        self._share = 0.2
        self._gating = False

    def ended(self, started_s: float, now_s: float) -> None:
        self._gating = True

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        step = -0.1 if latency_ms > 0.8 * self.slo.target_ms else 0.002
        self._share = min(max(self._share + step * count, 0.05), 1.0)

    def wish(self, now_s: float) -> tuple[bool, float]:
        if self._gating:
            return bool(self.in_flight), math.inf
        return self._cycle.wish(0.1 * self._share, 0.1 * (1 - self._share), now_s)
