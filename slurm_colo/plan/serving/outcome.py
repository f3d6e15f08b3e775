"""What one run of a server beside training came to, on the emulator or on real processes."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from slurm_colo.admin.selftest.load import statistic
from slurm_colo.model import Slo


class Outcome(Struct, frozen=True):
    arrivals_s: Sequence[float]  # from the run's start
    latencies_ms: Sequence[float]  # one for each arrival, counted from it
    training_speed: Sequence[float]  # in each second of the run; 1 is the trainers' speed alone
    state: str | None = None  # "unattainable" if the controller ever said so, else its last word
    paused_pct: float | None = None
    relief_ms: float | None = None  # as the controller measured it
    threads_pct: Sequence[tuple[float, int]] = ()  # (from when, the trainers' percentage)

    @property
    def mean_training_speed(self) -> float:
        return fmean(self.training_speed or [0.0])

    def latency_ms(self, percentile: float | None) -> float:
        return statistic(self.latencies_ms, percentile)

    def meets(self, slo: Slo) -> bool:
        return self.latency_ms(slo.percentile) <= slo.target_ms

    def late_pct(self, slo: Slo) -> float:
        """The share of requests slower than the target."""
        return 100 * fmean([ms > slo.target_ms for ms in self.latencies_ms])
