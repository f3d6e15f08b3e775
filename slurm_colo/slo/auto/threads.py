"""`auto`'s slow tier: fewer threads, where pauses are too blunt or too many."""

import math
from typing import NamedTuple

from slurm_colo.slo.auto.relief import Relief
from slurm_colo.slo.auto.traffic import Traffic
from slurm_colo.slo.latency import Tally
from slurm_colo.slo.law import Law, clamp

_SETTLE_S = 60.0
_STEADY_S = 120.0  # a restart costs the trainer seconds
_RETRY_S = 3600.0  # before going back to what has failed
_FIRST_STRETCH = 1.35  # how much longer latency is taken to be allowed, before that is known


class Reading(NamedTuple):
    gating: bool
    strain: float
    slack: float
    resting: float  # the share of each cycle that is a pause, when not gating


class ThreadTier:
    """Advice is always one step from the percentage in force, so it can't wind up."""

    def __init__(self, law: Law, relief: Relief, traffic: Traffic) -> None:
        self._law = law
        self._relief = relief
        self._traffic = traffic
        self._in_force = 0
        self._ceiling = 0  # the most that the trainers have had
        self._too_many = 0, -math.inf  # the percentage last cut, and when
        self._harm_before: float | None = None  # while a cut is on trial
        self._cut_after_s = -math.inf
        self._advised_s = -math.inf
        self._since_s = 0.0
        self._tally = Tally(law.slo)
        self._strain = 0.0
        self._slack = 0.0
        self.has_more = False  # whether a cut may yet help

    @property
    def _load(self) -> float:
        return self._traffic.rate_per_s * (self._relief.quiet_s or 0)

    def observe(self, latency_ms: float, count: float) -> None:
        self._tally.add(latency_ms, count)

    def review(self, reading: Reading, now_s: float) -> None:
        """Call it once a second."""
        training = self._law.training
        if training.threads_pct and training.threads_pct != self._in_force:
            self._relief.rescale(self._in_force / training.threads_pct)
            self._in_force, self._since_s = training.threads_pct, now_s
            self._ceiling = max(self._ceiling, self._in_force)
            self._tally, self._strain = Tally(self._law.slo), 0.0
        self._strain += (reading.strain - self._strain) / _SETTLE_S
        self._slack += (reading.slack - self._slack) / _SETTLE_S * 3
        may_cut = self._in_force > 1 and now_s >= self._cut_after_s and not training.takes_turns
        guided = not reading.gating or self._relief.delay_s is not None
        self.has_more = may_cut and guided and training.can_restart and reading.strain > 0
        if now_s < self._advised_s + _SETTLE_S or not self._tally.count:
            return
        if self._harm_before is not None and self._in_force < self._too_many[0]:
            self._judge_cut(self._harm_before, reading, now_s)
        elif may_cut and (factor := self._cut(reading, now_s)):
            self._too_many = self._in_force, now_s
            self._harm_before = (
                self._harm(reading) if reading.strain > 0.9 or reading.gating else None
            )
            self._advise(min(self._in_force * factor, self._in_force - 1), now_s)
        elif (threads_pct := self._raised(reading, now_s)) > 1.1 * self._in_force:
            self._advise(threads_pct, now_s)

    def _harm(self, reading: Reading) -> float | None:
        return self._relief.cost_s if reading.gating else self._tally.statistic_ms()

    def _judge_cut(self, before: float, reading: Reading, now_s: float) -> None:
        after = self._harm(reading)
        if now_s < self._since_s + _STEADY_S and (after is None or not reading.gating):
            return
        self._harm_before = None
        helped = reading.strain < 0.9 or (after is not None and after < 0.95 * before)
        if not helped:
            self._cut_after_s = now_s + _RETRY_S
            self._advise(self._too_many[0], now_s)

    def _cut(self, reading: Reading, now_s: float) -> float | None:
        first = self._in_force == self._ceiling
        # Strain may be left over from before the last change, so ask what has happened since.
        missed = (self._tally.statistic_ms() or 0) > self._law.slo.target_ms
        lasting = missed and min(self._strain, reading.strain) > 0.65 and self._tally.late >= 20
        if not reading.gating:
            steady = now_s > self._since_s + _STEADY_S and reading.slack < self._slack + 0.01
            # Kernels that fit side by side waste less than taking turns at the whole GPU does.
            crowded = first and steady and reading.resting > 0.3
            return 0.55 if crowded or (lasting and reading.slack < 0.1) else None
        delay = (self._relief.delay_s or 0) * 1000 / self._law.slo.target_ms
        starved = self._law.training.limits.debt > 0.5
        if (delay > 0.7 and reading.strain > 0.1 and first) or (delay > 0.15 and starved):
            return min(self._factor(1.0, _FIRST_STRETCH), 0.75)
        return (0.75 if delay < 1 else 0.6) if lasting and delay else None

    def _raised(self, reading: Reading, now_s: float) -> float:
        slo, relief = self._law.slo, self._relief
        waited_s = now_s - self._since_s
        enough = 20.0 if slo.percentile is None else 1500 / (100 - slo.percentile)
        # Near full load, queues build and drain slowly, and a calm minute proves little.
        enough *= max(1, 0.3 / (1 - min(self._load, 0.95))) ** 2
        known = self._tally.count >= enough or waited_s > _RETRY_S / 4
        if waited_s < _STEADY_S or not known or self._strain > 0.02:
            return 0
        factor = 2.0 if reading.slack > 0.95 else 1.0
        if reading.gating and relief.cost_s and relief.quiet_s:
            stretch = slo.target_ms / (self._tally.statistic_ms() or slo.target_ms)
            factor = min(self._factor(1 + relief.cost_s / relief.quiet_s, stretch**0.7), 3.0)
        too_many, cut_s = self._too_many
        most = 0.8 * too_many if now_s < cut_s + _RETRY_S / 4 else self._ceiling
        return min(round(self._in_force * factor), round(most))

    def _factor(self, slowdown: float, stretch: float) -> float:
        """Scale the threads so that latency is `stretch` times what it is at this slowdown.

        A queue's latency goes as slowdown / (1 - load * slowdown), and slowdown - 1 as threads.
        """
        quiet_s, cost_s = self._relief.quiet_s or 0.0, self._relief.cost_s or math.inf
        load = min(self._load, 0.98 / slowdown)
        wanted = slowdown * stretch / (1 + load * slowdown * (stretch - 1))
        return (wanted - 1) * quiet_s / cost_s

    def _advise(self, threads_pct: float, now_s: float) -> None:
        law, advice = self._law, round(clamp(threads_pct, 1, self._ceiling))
        why = {
            "latency_ms": self._tally.statistic_ms(),
            "relief_s": self._relief.relief_s,
            "cost_s": self._relief.cost_s,
            "strain": self._strain,
        }
        law.log(now_s, "threads_pct", law.threads_pct or self._in_force, advice, **why)
        law.threads_pct, self._advised_s = advice, now_s
