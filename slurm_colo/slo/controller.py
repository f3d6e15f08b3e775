"""One GPU's controller. The package's docstring says how to drive it."""

import math
from collections.abc import Callable, Hashable, Mapping

from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Slo, SloStatus
from slurm_colo.slo.auto.law import Auto
from slurm_colo.slo.gpucolo import GpuColo
from slurm_colo.slo.latency import Tally
from slurm_colo.slo.law import Law, Training
from slurm_colo.slo.pause_budget import PauseBudget
from slurm_colo.slo.tracker import SloTracker
from slurm_colo.slo.types import Attainment, Change, Decision, Window

MakeLaw = Callable[[int, Slo, Training], Law]

_LAWS: dict[str, MakeLaw] = {"auto": Auto, "gpucolo": GpuColo}
_LONGEST_WAIT_S = 1.0


class Controller:
    def __init__(self, settings: ControlSettings, law: MakeLaw | None = None) -> None:
        """`law` replaces the one in the settings, for benchmarks of fixed settings."""
        self._settings = settings
        self._make_law = law or _LAWS[settings.controller]
        self._training = Training(PauseBudget(settings))
        self._services: dict[int, SloTracker] = {}
        self._trainers: dict[int, tuple[int, bool, bool, bool]] = {}
        self._now_s = -math.inf

    def add_slo(self, job_id: int, slo: Slo, now_s: float) -> None:
        law = self._make_law(job_id, slo, self._training)
        self._services[job_id] = SloTracker(law, self._settings)

    def set_trainer(
        self,
        job_id: int,
        threads_pct: int,
        can_restart: bool,
        now_s: float,
        takes_turns: bool = False,
        gated: bool = False,
    ) -> None:
        """`threads_pct` is what its running processes have, whatever was advised since."""
        self._trainers[job_id] = threads_pct, can_restart, takes_turns, gated
        self._sum_up_trainers()

    def remove(self, job_id: int, now_s: float) -> None:
        self._services.pop(job_id, None)
        self._trainers.pop(job_id, None)
        self._sum_up_trainers()

    def request_started(self, job_id: int, request: Hashable, now_s: float) -> None:
        if service := self._services.get(job_id):
            service.started(request, now_s)

    def first_token(self, job_id: int, request: Hashable, now_s: float) -> None:
        if service := self._services.get(job_id):
            service.first_token(request, now_s)

    def request_ended(self, job_id: int, request: Hashable, now_s: float, ok: bool = True) -> None:
        if service := self._services.get(job_id):
            service.ended(request, now_s, ok)

    def request_failed(self, job_id: int, request: Hashable, now_s: float) -> None:
        if service := self._services.get(job_id):
            service.ended(request, now_s, ok=True, failed=True)

    def request_may_be_endless(self, job_id: int, request: Hashable) -> None:
        if service := self._services.get(job_id):
            service.may_be_endless(request)

    def gpu_busy(self, job_id: int, busy: bool | None) -> None:
        """Whether the server has work on the GPU, as the preload says. None: it says no more."""
        if service := self._services.get(job_id):
            service.law.gpu_busy = busy

    def events_lost(self, job_id: int, now_s: float) -> None:
        if service := self._services.get(job_id):
            service.events_lost(now_s)

    def scraped(self, job_id: int, window: Window, now_s: float) -> None:
        if service := self._services.get(job_id):
            service.scraped(window, now_s)

    def decide(self, now_s: float) -> Decision:
        """The tightest SLO decides: any one pauses training, and the lowest advice stands."""
        now_s = self._now_s = max(now_s, self._now_s)
        pause, threads_pct, next_s = False, None, now_s + _LONGEST_WAIT_S
        for service in self._services.values():
            wished, until_s = service.wish(now_s)
            if self._trainers:
                pause |= wished
                next_s = min(next_s, until_s)
            if advice := service.law.threads_pct:
                threads_pct = min(advice, threads_pct or 100)
        limits = self._training.limits
        next_s = min(next_s, limits.apply(pause, now_s))
        return Decision(limits.paused, threads_pct, next_s)

    def status(self, job_id: int, now_s: float) -> SloStatus:
        return self._services[job_id].status(now_s)

    def open_requests(self, job_id: int) -> Mapping[Hashable, float]:
        return self._services[job_id].open_requests

    def attainment(self, job_id: int) -> Attainment:
        return self._services[job_id].attainment()

    def take_latencies(self, job_id: int) -> Tally:
        return self._services[job_id].take_latencies()

    def relief_s(self, job_id: int) -> float | None:
        """How long after a pause the job's requests run at full speed, once measured."""
        return self._services[job_id].law.relief_s

    def take_changes(self) -> list[Change]:
        changes = list(self._training.changes)
        self._training.changes.clear()
        return changes

    def _sum_up_trainers(self) -> None:
        trainers = self._trainers.values()
        # Advice can only move those that restart, so they are the ones to steer by.
        movable = [threads_pct for threads_pct, can_restart, *_ in trainers if can_restart]
        self._training.can_restart = bool(movable)
        self._training.threads_pct = max(movable or [pct for pct, *_ in trainers], default=None)
        self._training.takes_turns = all(takes_turns for *_, takes_turns, _ in trainers)
        self._training.gated = all(gated for *_, gated in trainers)
