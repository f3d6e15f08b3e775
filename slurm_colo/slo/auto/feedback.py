"""The two figures that steer `auto`: strain, which misses raise, and slack, which is earned."""

import math

from slurm_colo.model import Slo
from slurm_colo.slo.law import clamp

_RESERVE = 20.0  # late requests to keep in hand, since they come several at a time
_SPAN = 16.0  # so far short of the reserve, strain is full
_GAIN = 0.05
_ROOM_GAIN = 0.02
_IDLE_RELEASE_S = 120.0


class Budget:
    """An SLO as an account: each request pays in an allowance and draws its loss.

    Under p99 the allowance is 0.01 and a late request's loss is 1. Under a mean the allowance is
    1 and the loss is latency over target. The SLO is met while the balance is not negative.
    """

    def __init__(self, slo: Slo) -> None:
        self.target_ms = slo.target_ms
        self.on_mean = slo.percentile is None
        self.allowance = 1 - (slo.percentile or 0) / 100
        self.balance = 0.0
        self._reserve = 0.0

    @property
    def strain(self) -> float:
        """From 0, with the reserve in hand, to 1."""
        return clamp((self._reserve - self.balance) / _SPAN, 0, 1)

    @property
    def comfort(self) -> float:
        """From 0, with nothing in hand, to 1, with the full reserve."""
        return clamp(self.balance / _RESERVE, 0, 1)

    def loss(self, latency_ms: float, aim_ms: float) -> float:
        return latency_ms / aim_ms if self.on_mean else float(latency_ms > aim_ms)

    def record(self, latency_ms: float, count: float) -> None:
        self._reserve = min(self._reserve + count * min(self.allowance, 0.1) / 4, _RESERVE)
        change = count * (self.allowance - self.loss(latency_ms, self.target_ms))
        # Bounded, so that neither a good hour nor a bad one is made up for all the next day.
        self.balance = clamp(self.balance + change, -2 * _RESERVE, 6 * _RESERVE)


class Slack:
    """How freely training may run, from 0 to 1. It moves to hold the SLO's statistic at an aim.

    A high percentile says little in a minute, so it also rises while even the slowest are fast.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._memory = 40 + 4 * min(1 / budget.allowance, 200)
        self._peak_ms = 0.0
        self.value = 0.0

    def observe(self, latency_ms: float, aim_ms: float, weight: float) -> None:
        budget = self._budget
        faded_ms = self._peak_ms * math.exp(-weight / self._memory)
        self._peak_ms = max(faded_ms, min(latency_ms, 1.1 * aim_ms))
        room = max(0.0, 1 - self._peak_ms / aim_ms)
        error = budget.allowance - min(budget.loss(latency_ms, aim_ms), 3)
        self.value = clamp(self.value + weight * (_GAIN * error + _ROOM_GAIN * room), 0, 1)

    def idle(self, passed_s: float) -> None:
        """A server that nobody calls must not hold training back for ever."""
        self.value = min(self.value + clamp(passed_s, 0, 10) / _IDLE_RELEASE_S, 1)
