"""The default law. docs/concepts/slo-control.md describes it."""

import math

from slurm_colo.model import Slo
from slurm_colo.slo.auto.feedback import Budget, Slack
from slurm_colo.slo.auto.relief import AT_ONCE_S, Relief
from slurm_colo.slo.auto.threads import Reading, ThreadTier
from slurm_colo.slo.auto.traffic import Traffic
from slurm_colo.slo.law import Cycle, Law, Training

_RUN_S = 0.01
_SHORTEST_REST_S = 0.002
_LONG_PERIOD_S = 0.125
_MOST_GRACE = 0.25  # of the target
_SHORT_QUEUE = 3
_LEAST_SLACK = 0.1  # with less, training gets no turn while the server is at work
_NEGLIGIBLE = 0.05  # of the target: a delay from queued work that is not worth any training
_QUEUE_HOLD_S = 1.0  # unless the next scrape comes sooner
_IDLE_AFTER_S = 15.0  # some metrics pages are refreshed only every 10 s
_FORGIVE_S = 60.0  # strain holds training back only while requests keep coming
_SURVEY_RETRY_S = 10.0
_RESURVEY_S = 600.0
_CROWD = 16.0  # requests that end within one reaction time count as this many at most
# Slack's aim as a share of the target, with nothing in hand and with the full reserve. Slack adds
# little to a gate, so there it is not worth any of the budget. Scrapes bring bad news late.
_AIMS = {"gate": (0.8, 0.8), "cycle": (0.9, 1.015), "scrape": (0.65, 1.015), "off": (0.65, 1.015)}


class Auto(Law):
    gives_up = True

    def __init__(self, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._target_s = slo.target_ms / 1000
        self._period_s = min(2.0 ** math.floor(math.log2(self._target_s / 2)), _LONG_PERIOD_S)
        self._budget = Budget(slo)
        self._slack = Slack(self._budget)
        self._relief = Relief()
        self._traffic = Traffic()
        self._threads = ThreadTier(self, self._relief, self._traffic)
        self._cycle = Cycle()
        self._mode = "off"  # then "gate", "cycle" while requests are in flight, or "scrape"
        self._busy_s = 0.0  # since when the server has had work
        self._crowd = 0.0
        self._observed_s = -math.inf
        self._scraped_s = -math.inf
        self._hold_until_s = -math.inf
        self._survey_s = -math.inf
        self._survey_wait_s = _SURVEY_RETRY_S
        self._review_s = -math.inf
        self._logged_ms: dict[str, float] = {}

    @property
    def spent(self) -> bool:
        tightest = self._slack.value < 0.1 and self._budget.strain >= 1
        return tightest and self._budget.balance < 0 and not self._threads.has_more

    @property
    def _strain(self) -> float:
        """The budget's, if holding training back between requests can help at all."""
        delay_s = self._relief.delay_s
        helps = delay_s is None or delay_s > _NEGLIGIBLE * self._target_s
        return self._budget.strain if helps else 0.0

    def started(self, now_s: float) -> None:
        if len(self.in_flight) == 1:
            self._busy_s = now_s

    def ended(self, started_s: float, now_s: float) -> None:
        traffic, limits = self._traffic, self.training.limits
        began_s = max(started_s, traffic.ended_s)
        traffic.ended(started_s, next(iter(self.in_flight.values()), None), now_s)
        self._set_mode("gate" if traffic.serial else "cycle", now_s)
        if traffic.serial and limits.paused and limits.since_s < began_s + AT_ONCE_S:
            self._relief.add(max(0.0, began_s - limits.since_s), now_s - began_s)

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        self._crowd = self._recent_requests(now_s) + count
        self._observed_s = now_s
        budget = self._budget
        budget.record(latency_ms, count)
        first, last = _AIMS[self._mode]
        aim = first + (last - first) * budget.comfort
        weight = count * min(1.0, _CROWD / self._crowd)
        self._slack.observe(latency_ms, aim * self.slo.target_ms, weight)
        self._threads.observe(latency_ms, count)

    def scraped(self, count: float, queue_depth: float | None, now_s: float) -> None:
        self._set_mode("scrape", now_s)
        if not count and not queue_depth:
            quiet_s = _IDLE_AFTER_S + self._target_s
            self._slack.idle(now_s - max(self._scraped_s, self._observed_s + quiet_s))
        self._scraped_s = now_s
        # A queue shows before its requests do. By Little's law, this is a quarter of the target.
        backed_up = (queue_depth or 0) > self._recent_requests(now_s) / 4
        self._hold_until_s = now_s + _QUEUE_HOLD_S if backed_up else -math.inf

    def wish(self, now_s: float) -> tuple[bool, float]:
        if now_s >= self._review_s:
            self._review(now_s)
        if now_s < self._hold_until_s and (self.gpu_busy is not False or self.has_events):
            return True, self._hold_until_s
        if self._mode == "gate":
            return self._gate(now_s)
        if self.gpu_busy is not None and not self.has_events:
            return self._follow_gpu(now_s)
        sees_gaps = self._mode == "cycle" or (self.slo.signal == "itl" and self.has_events)
        if sees_gaps and not self.in_flight:
            return self._run_and_rest(self._idle_rest_s(now_s), now_s)
        return self._run_and_rest(self._rest_s(), now_s)

    def _recent_requests(self, now_s: float) -> float:
        """How many have ended within about the time that a pause takes to show."""
        reaction_s = max(0.25, self._target_s)
        return self._crowd * math.exp(min(0, self._observed_s - now_s) / reaction_s)

    def _gate(self, now_s: float) -> tuple[bool, float]:
        close_s = self._busy_s + self._grace_s() if self.in_flight else math.inf
        if now_s >= close_s:
            return True, math.inf
        pause, until_s = self._run_and_rest(self._idle_rest_s(now_s), now_s)
        return pause, min(until_s, close_s)

    def _follow_gpu(self, now_s: float) -> tuple[bool, float]:
        """Scrapes give the latencies, and the preload tells when the server is at work."""
        if not self.gpu_busy:
            return self._run_and_rest(self._idle_rest_s(now_s), now_s)
        if self._slack.value < _LEAST_SLACK and self.training.limits.debt < 0.5:
            return True, math.inf
        return self._run_and_rest(self._rest_s(), now_s)

    def _grace_s(self) -> float:
        """How long the server may be busy before the gate closes."""
        calm = not self._budget.strain and len(self.in_flight) <= _SHORT_QUEUE
        earned = self._slack.value * self._budget.comfort if calm else 0.0
        # Better to repay training while the server's queue is short than be made to in a burst.
        owed = max(0.0, 2 * self.training.limits.debt - 1)
        most_s = _MOST_GRACE * self._target_s
        grace_s = max(earned * (most_s - (self._relief.delay_s or 0)), owed * most_s)
        return grace_s if grace_s > AT_ONCE_S else 0.0  # no timer keeps a shorter one

    def _idle_rest_s(self, now_s: float) -> float:
        """Under strain, let the launch queue run down before a request comes."""
        if self.training.gated:
            return 0.0
        strain = self._strain if now_s < self._observed_s + _FORGIVE_S else 0.0
        # Rests shorter than the relief time cost training little, so they come first.
        reliefs = min(2.5 * strain, 0.8) + 20 * max(0.0, strain - 0.5) ** 2
        return (self.relief_s or 0.1) * reliefs

    def _rest_s(self) -> float:
        """Slices stay well under the target. Long ones suit a trainer with a long queue."""
        longest_s = max(0.14, self._target_s / 2)
        rest_s: float = longest_s * (_SHORTEST_REST_S / 2 / longest_s) ** self._slack.value
        return rest_s

    def _run_and_rest(self, rest_s: float, now_s: float) -> tuple[bool, float]:
        if rest_s < _SHORTEST_REST_S:
            return False, math.inf
        limits = self.training.limits
        # In debt, training would soon be let loose on requests; better that it has longer turns.
        share = min(limits.rate + limits.debt**2 * 2, 0.99)
        run_s = max(_RUN_S, rest_s * share / (1 - share))
        if self._mode != "scrape" or run_s + rest_s >= self._period_s:
            return self._cycle.wish(run_s, rest_s, now_s)
        # This mode cycles without end, and each turn costs the watcher CPU. So turns are no shorter
        # than the SLO needs, and lie on a grid, where all GPUs' share one wake-up.
        began_s = now_s - now_s % self._period_s
        pause_s = began_s + self._period_s * run_s / (run_s + rest_s)
        return (False, pause_s) if now_s < pause_s else (True, began_s + self._period_s)

    def _set_mode(self, mode: str, now_s: float) -> None:
        if mode != self._mode:
            self.log(now_s, "mode", self._mode, mode, in_flight=len(self.in_flight))
            self._mode, self._slack.value = mode, 0.0

    def _review(self, now_s: float) -> None:
        self._review_s = now_s + 1
        if self.training.threads_pct is None:
            self._slack.value = 0.0  # what was earned without training says nothing about it
            return
        self._relief.update()
        self.relief_s = self._relief.relief_s
        if self._mode == "gate":
            self._survey(now_s)
        resting = self._rest_s() / (self._rest_s() + _RUN_S)
        reading = Reading(self._mode == "gate", self._strain, self._slack.value, resting)
        self._threads.review(reading, now_s)
        self._log_settings(now_s)

    def _survey(self, now_s: float) -> None:
        """Hold one long pause to see the server's own speed, if requests are likely to come."""
        if self._relief.knows_quiet:
            if self._strain < 0.5 or now_s < self._survey_s + _RESURVEY_S:
                return
            # Heavier requests would pass for training's doing.
            self._relief.forget_quiet()
            self._survey_wait_s = _SURVEY_RETRY_S
        busy = self._traffic.rate_per_s > 3 and self._traffic.ended_s > now_s - 0.5
        if (busy or self._budget.strain) and now_s >= self._survey_s:
            self._hold_until_s = now_s + 2 * self._relief.settled_s
            self._survey_s = now_s + self._survey_wait_s
            self._survey_wait_s *= 3

    def _log_settings(self, now_s: float) -> None:
        """They move with every request, so log only a halving or a doubling."""
        settings = {"rest_ms": self._rest_s()}
        if self._mode == "gate":
            settings = {"grace_ms": self._grace_s(), "rest_ms": self._idle_rest_s(now_s)}
        for name, value_s in settings.items():
            old, new = self._logged_ms.get(name, 0.0), value_s * 1000
            if not 0.5 < (new + 5) / (old + 5) < 2:
                self._logged_ms[name] = new
                why = {"slack": self._slack.value, "balance": self._budget.balance}
                self.log(now_s, name, old, new, relief_s=self.relief_s, **why)
