"""GPUColo's burst and SLO-sweep experiments, on the emulator.

One figure is taken from the paper: the service time is set so that the burst, uncontrolled, takes
98 ms a batch. The rest is the emulator's own physics, which is not an RTX 3090's.
"""

import math
from dataclasses import replace
from functools import partial
from statistics import fmean

from msgspec import Struct

from slurm_colo.config import ControlSettings
from slurm_colo.model import Slo
from slurm_colo.plan.serving import Outcome, Server, Trainer, simulate
from slurm_colo.slo.law import Law, Training, clamp

BURST_SLO = Slo(90)
_DURATION_S = 400
_BURST_S = 90, 290
_GROWTH = 115 / 105
_UNCONTROLLED_MS = 98
_TOLERANCE = 1.02
_ARRIVALS_S = [batch / 8 for batch in range(8 * _DURATION_S)]
_TRAINER = Trainer(threads_pct=80, can_restart=True)
_GPUCOLO = ControlSettings(controller="gpucolo")


class Figure(Struct, frozen=True):
    name: str
    paper: str
    emulated: str


class ThreadsOnly(Law):
    """Stands for GSLICE: the thread percentage alone, every 25 s. It is told the true slope."""

    def __init__(self, ms_per_point: float, job_id: int, slo: Slo, training: Training) -> None:
        super().__init__(job_id, slo, training)
        self._ms_per_point = ms_per_point
        self._next_s = 25.0

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        if now_s >= self._next_s and self.training.threads_pct:
            self._next_s += 25
            if not 1 / _TOLERANCE < latency_ms / self.slo.target_ms < _TOLERANCE:
                step = (self.slo.target_ms - latency_ms) / self._ms_per_point
                self.threads_pct = round(clamp(self.training.threads_pct + step, 1, 100))


def reproduce() -> tuple[list[Figure], dict[str, Outcome]]:
    """The figures side by side, and the burst's runs."""
    [probe] = simulate([Server(None, 1000, [0.0])], [_TRAINER], 1)
    service_ms = _UNCONTROLLED_MS / _GROWTH / (probe.latencies_ms[0] / 1000)
    steady = Server(None, service_ms, _ARRIVALS_S)
    sizes = [_GROWTH if _BURST_S[0] <= at_s < _BURST_S[1] else 1 for at_s in _ARRIVALS_S]
    burst = replace(steady, slo=BURST_SLO, sizes=sizes)
    ms_per_point = (_UNCONTROLLED_MS - service_ms * _GROWTH) / _TRAINER.threads_pct
    run = partial(simulate, trainers=[_TRAINER], duration_s=_DURATION_S)
    runs = {
        "no control": run([replace(burst, slo=None)])[0],
        "threads only": run([burst], law=partial(ThreadsOnly, ms_per_point))[0],
        "gpucolo": run([burst], settings=_GPUCOLO)[0],
    }
    gpucolo = runs["gpucolo"]
    threads = " > ".join(str(pct) for _, pct in gpucolo.threads_pct)
    gain = gpucolo.mean_training_speed / runs["threads only"].mean_training_speed - 1
    figures = [
        Figure("burst: uncontrolled (set)", "98 ms", _mean(runs["no control"], *_BURST_S)),
        Figure("burst: under gpucolo", "SLO 90 ms", _mean(gpucolo, *_BURST_S)),
        Figure("burst: threads", "80 > 30 > 34 > 76", threads),
        Figure("burst: training over threads only", "+51.5%", f"{gain:+.1%}"),
    ]
    for target_ms in range(75, 100, 5):
        [outcome] = run([replace(steady, slo=Slo(target_ms))], settings=_GPUCOLO)
        met = outcome.latency_ms(None) <= target_ms * _TOLERANCE
        emulated = (
            f"{'met' if met else 'missed'}: {_mean(outcome, 0, math.inf)}, "
            f"training {outcome.mean_training_speed:.0%}"
        )
        paper = "missed" if target_ms == 75 else "met"
        figures.append(Figure(f"sweep: SLO {target_ms} ms", paper, emulated))
    return figures, runs


def _mean(outcome: Outcome, from_s: float, to_s: float) -> str:
    pairs = zip(outcome.arrivals_s, outcome.latencies_ms, strict=True)
    return f"{fmean(ms for at_s, ms in pairs if from_s <= at_s < to_s):.1f} ms"
