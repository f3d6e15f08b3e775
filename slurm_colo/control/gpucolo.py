"""GPUColo (Chen, Subramaniyan and Wang, ICDCS 2024): periodic sleep, and a thread percentage."""

from slurm_colo.control.latency import Tally
from slurm_colo.control.law import Cycle, Law, Training
from slurm_colo.model import Slo

INNER_S = 4.0
WORK_S = 0.6
MOST_SLEEP_S = 1.0


class GpuColo(Law):
    def __init__(self, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._cycle = Cycle()
        self._period = Tally(slo)
        self._inner_s: float | None = None
        self.sleep_s = 0.0

    @property
    def spent(self) -> bool:
        return self.sleep_s >= MOST_SLEEP_S

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        self._period.add(latency_ms, count)

    def wish(self, now_s: float) -> tuple[bool, float]:
        if self._inner_s is None:
            self._inner_s = now_s + INNER_S
        if now_s >= self._inner_s:
            self._inner_s = now_s + INNER_S
            if latency_ms := self._period.statistic_ms():
                step_s = (latency_ms - self.slo.target_ms) / latency_ms
                sleep_s = min(max(self.sleep_s + step_s, 0.0), MOST_SLEEP_S)
                self.log(now_s, "sleep_s", self.sleep_s, sleep_s, latency_ms=latency_ms)
                self.sleep_s = sleep_s
            self._period = Tally(self.slo)
        pause, until_s = self._cycle.wish(WORK_S, self.sleep_s, now_s)
        return pause, min(until_s, self._inner_s)
