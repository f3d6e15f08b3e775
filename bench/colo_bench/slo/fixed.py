"""The best fixed setting for a case, found with hindsight: what `auto` is measured against."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from slurm_colo.model import Slo
from slurm_colo.plan.serving import Outcome, Server, Simulation, Trainer
from slurm_colo.slo.law import Cycle, Law, Training

_THREADS_PCT = (100, 80, 60, 45, 35, 25, 18, 12, 8, 4, 1)
_RUNS_MS = (10, 100, 600)
_HALVINGS = 7
_GLANCE = 0.05  # of a run: enough to see that a setting trains far less than the best so far


@dataclass(frozen=True)
class Fixed:
    threads_pct: int = 100
    gate: bool = False  # pause whenever a request is in flight
    run_ms: float = 0
    pause_ms: float = 0

    def __str__(self) -> str:
        parts = ["gate"] * self.gate
        if self.threads_pct < 100:
            parts.append(f"{self.threads_pct}% threads")
        if self.pause_ms:
            parts.append(f"{self.run_ms:.0f} ms on, {self.pause_ms:.0f} off")
        return ", ".join(parts) or "no control"


class FixedLaw(Law):
    def __init__(self, setting: Fixed, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._setting = setting
        self._cycle = Cycle()

    def wish(self, now_s: float) -> tuple[bool, float]:
        setting = self._setting
        if setting.gate and self.in_flight:
            return True, math.inf
        return self._cycle.wish(setting.run_ms / 1000, setting.pause_ms / 1000, now_s)


class Search:
    """Assumes that fewer threads or longer pauses never add latency or training."""

    def __init__(self, server: Server, trainer: Trainer, duration_s: float) -> None:
        assert server.slo is not None
        self._slo = server.slo
        self._server = server
        self._trainer = replace(trainer, can_restart=False)
        self._duration_s = duration_s
        self._tried: dict[Fixed, bool] = {}
        self.best: tuple[Fixed, Outcome] | None = None

    def thread_split(self, gate: bool = False) -> "Search":
        if self._too_loose(Fixed(100, gate)):
            self._bisect(lambda tightness: Fixed(round(100 ** (1 - tightness)), gate))
        return self

    def everything(self) -> "Search":
        """Thread splits, the gate, duty cycles, and all their combinations."""
        self.thread_split(gate=True).thread_split()
        for threads_pct in _THREADS_PCT:
            for gate in True, False:
                if self._too_loose(plain := Fixed(threads_pct, gate)):
                    for run_ms in _RUNS_MS:
                        self._bisect(partial(_with_cycle, plain, run_ms))
        return self

    def _bisect(self, setting: Callable[[float], Fixed]) -> None:
        if self._too_loose(setting(1)):
            return
        loose, tight = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (loose + tight) / 2
            loose, tight = (middle, tight) if self._too_loose(setting(middle)) else (loose, middle)

    def _too_loose(self, setting: Fixed) -> bool:
        if setting not in self._tried:
            self._tried[setting] = self._misses(setting)
        return self._tried[setting]

    def _misses(self, setting: Fixed) -> bool:
        """False too for a setting that can't beat the best, since no tighter one can."""
        trainer = replace(self._trainer, threads_pct=setting.threads_pct)
        run = Simulation([self._server], [trainer], law=partial(FixedLaw, setting))
        late_allowed = len(self._server.arrivals_s) * (1 - (self._slo.percentile or 0) / 100)
        to_beat = self.best[1].mean_training_speed if self.best else 0.0
        glance_s = max(30, int(self._duration_s * _GLANCE))
        for second in range(1, math.ceil(self._duration_s)):
            run.run_second()
            if run.late > late_allowed:
                return True
            # The margin for chance shrinks as the run goes on.
            if second % glance_s == 0:
                margin = 0.04 * math.sqrt(self._duration_s / second - 1)
                if fmean(run.speeds) * (1 + margin) < to_beat:
                    return False
        [outcome] = run.finish(self._duration_s)
        if not outcome.meets(self._slo):
            return True
        if outcome.mean_training_speed > to_beat:
            self.best = setting, outcome
        return False


def _with_cycle(plain: Fixed, run_ms: float, tightness: float) -> Fixed:
    """From a pause a tenth as long as the run, down to training's least share."""
    return replace(plain, run_ms=run_ms, pause_ms=run_ms * 0.1 * 155**tightness)
