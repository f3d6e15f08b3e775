"""One stream of requests under each way of sharing, emulated or on real processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import Struct

from colo_bench.slo.fixed import Search
from colo_bench.slo.live import run_live
from slurm_colo.config import ControlSettings
from slurm_colo.model import Slo
from slurm_colo.plan.serving import Outcome, Server, Trainer, simulate

Platform = Literal["emulator", "cpu", "pytorch"]

_CPU_TRAINERS = 2
_OUT_OF_REACH = Slo(0.001)  # drives gpucolo to its longest sleep: the lowest latency it can give
_GPUCOLO = ControlSettings(controller="gpucolo")
_AUTO = ControlSettings()


class Row(Struct, frozen=True):
    control: str
    mean_ms: float
    latency_ms: float  # the SLO's statistic
    late_pct: float
    met: bool
    training_pct: float  # of its speed alone
    idle_time_pct: float | None  # that, against the time which the server alone leaves
    relief_ms: float | None
    state: str | None


@dataclass(frozen=True)
class Bench:
    platform: Platform
    arrivals_s: Sequence[float]
    duration_s: float
    service_ms: float
    trainer: Trainer  # on the emulator

    @property
    def load(self) -> float:
        return len(self.arrivals_s) * self.service_ms / 1000 / self.duration_s

    def alone(self) -> Outcome:
        return self._run(None, _AUTO, shared=False)

    def contenders(self, slo: Slo) -> Iterator[tuple[str, Outcome]]:
        yield "no control", self._run(None, _AUTO)
        if self.platform == "emulator":
            yield self._thread_split(slo)
        yield "gpucolo", self._run(slo, _GPUCOLO)
        yield "gpucolo, tightest", self._run(_OUT_OF_REACH, _GPUCOLO)
        yield "auto", self._run(slo, _AUTO)

    def row(self, control: str, outcome: Outcome, slo: Slo) -> Row:
        training_pct = 100 * outcome.mean_training_speed
        return Row(
            control,
            outcome.latency_ms(None),
            outcome.latency_ms(slo.percentile),
            outcome.late_pct(slo),
            outcome.meets(slo),
            training_pct,
            training_pct / (1 - self.load) if self.load < 1 else None,
            outcome.relief_ms,
            outcome.state,
        )

    def _thread_split(self, slo: Slo) -> tuple[str, Outcome]:
        """The widest that meets the SLO, or else half."""
        server = Server(slo, self.service_ms, self.arrivals_s)
        if best := Search(server, self.trainer, self.duration_s).thread_split().best:
            return f"{best[0].threads_pct}% threads", best[1]
        halved = replace(self, trainer=replace(self.trainer, threads_pct=50))
        return "50% threads", halved._run(None, _AUTO)

    def _run(self, slo: Slo | None, settings: ControlSettings, shared: bool = True) -> Outcome:
        if self.platform == "emulator":
            server = Server(slo, self.service_ms, self.arrivals_s)
            return simulate([server], [self.trainer] * shared, self.duration_s, settings)[0]
        return run_live(
            self.arrivals_s,
            self.duration_s,
            self.service_ms,
            trainers=_CPU_TRAINERS * shared,
            slo=slo,
            settings=settings,
            pytorch=self.platform == "pytorch",
        )
