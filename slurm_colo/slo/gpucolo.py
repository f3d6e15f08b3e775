"""GPUColo (Chen, Subramaniyan and Wang, ICDCS 2024): periodic sleep, and a thread percentage.

The paper fits latency to sleep, l = m·s + n, by a sweep beforehand. Here the fit is online, and
against the share of time that training is awake, in which latency is nearer to linear.
"""

import math
from statistics import fmean

from slurm_colo.model import Slo
from slurm_colo.slo.latency import Tally
from slurm_colo.slo.law import Cycle, Law, Training, clamp

_INNER_S = 4.0
_OUTER_S = 100.0
_WORK_S = 0.6
_MOST_SLEEP_S = 1.0
_TOLERANCE = 0.02
_SETTLED_PERIODS = 6
_FORGETTING = 0.9


class Slope:
    """What training costs when awake all the time, by least squares on successive differences."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self._products = 0.0
        self._squares = 0.0

    def add(self, awake: float, latency_ms: float) -> None:
        if self._last and abs(step := awake - self._last[0]) > 0.01:
            self._products = _FORGETTING * self._products + step * (latency_ms - self._last[1])
            self._squares = _FORGETTING * self._squares + step**2
        self._last = awake, latency_ms

    def cost_ms(self, latency_ms: float) -> float:
        """Too high only slows the loop, and under half the truth upsets it, so guess high."""
        prior = 0.002
        fitted_ms = (self._products + prior * latency_ms / 2) / (self._squares + prior)
        return clamp(fitted_ms, 0.1 * latency_ms, 2 * latency_ms)


class GpuColo(Law):
    """Each tier steps from the setting in force and is clamped, so neither winds up."""

    def __init__(self, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._sleep_s = 0.0
        self._cycle = Cycle()
        self._period = Tally(slo)
        self._slope = Slope()
        self._in_force: int | None = None
        self._unslept_ms: list[float] = []
        self._cost_ms = 0.0
        self._inner_s = self._outer_s = math.inf

    @property
    def spent(self) -> bool:
        training = self.training
        can_cut = training.can_restart and not training.takes_turns and training.threads_pct != 1
        return self._sleep_s >= _MOST_SLEEP_S and not can_cut

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        self._period.add(latency_ms, count)
        if self._inner_s == math.inf:
            self._inner_s, self._outer_s = now_s + _INNER_S, now_s + _OUTER_S

    def wish(self, now_s: float) -> tuple[bool, float]:
        if now_s >= self._inner_s:
            self._inner_s = now_s + _INNER_S
            if self.training.threads_pct != self._in_force:
                self._in_force = self.training.threads_pct
                self._slope, self._unslept_ms = Slope(), []
            latency_ms, self._period = self._period.statistic_ms(), Tally(self.slo)
            if latency_ms and self._in_force:
                self._inner(latency_ms, now_s)
        if now_s >= self._outer_s:
            self._outer_s = now_s + _OUTER_S
            if self._in_force and self._unslept_ms and not self.training.takes_turns:
                self._outer(self._in_force, now_s)
        pause, until_s = self._cycle.wish(_WORK_S, self._sleep_s, now_s)
        return pause, min(until_s, self._inner_s)

    def _inner(self, latency_ms: float, now_s: float) -> None:
        awake = _WORK_S / (_WORK_S + self._sleep_s)
        self._slope.add(awake, latency_ms)
        self._cost_ms = self._slope.cost_ms(latency_ms)
        self._unslept_ms.append(latency_ms + self._cost_ms * (1 - awake))
        del self._unslept_ms[:-_SETTLED_PERIODS]
        slope = -self._cost_ms * awake**2 / _WORK_S  # the paper's m, at this sleep
        sleep_s = clamp(self._sleep_s + (self.slo.target_ms - latency_ms) / slope, 0, _MOST_SLEEP_S)
        why = {"latency_ms": latency_ms, "slope_ms_per_s": slope}
        self.log(now_s, "sleep_s", round(self._sleep_s, 2), round(sleep_s, 2), **why)
        self._sleep_s = sleep_s

    def _outer(self, in_force: int, now_s: float) -> None:
        """Choose the percentage at which no sleep would be needed."""
        unslept_ms, advice = fmean(self._unslept_ms), in_force
        error_ms = self.slo.target_ms - unslept_ms
        gain = self._cost_ms / in_force
        if abs(error_ms) > _TOLERANCE * self.slo.target_ms:
            advice = round(clamp(in_force + error_ms / gain, 1, 100))
        why = {"unslept_ms": unslept_ms, "ms_per_point": gain}
        self.log(now_s, "threads_pct", self.threads_pct or in_force, advice, **why)
        self.threads_pct = advice
