"""The watcher's loop, in virtual time."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from slurm_colo.config import ControlSettings
from slurm_colo.model import ColoError
from slurm_colo.plan.serving.jobs import Server, Serving, Trainer, Training
from slurm_colo.plan.serving.outcome import Outcome
from slurm_colo.sandbox.emulator.device import Device
from slurm_colo.slo import Controller, Window
from slurm_colo.slo.controller import MakeLaw

_EDGES_MS = [*(1.25**power for power in range(50)), math.inf]
_IDLE_AFTER_S = 0.004  # the preload waits 3 ms before it says so, and looks every half of one


def simulate(
    servers: Sequence[Server],
    trainers: Sequence[Trainer],
    duration_s: float,
    settings: ControlSettings | None = None,
    law: MakeLaw | None = None,
) -> list[Outcome]:
    """Run them on one GPU, and return an outcome for each server."""
    return Simulation(servers, trainers, settings, law).finish(duration_s)


class Simulation:
    """A server's job id is its index; the trainers' ids follow."""

    def __init__(
        self,
        servers: Sequence[Server],
        trainers: Sequence[Trainer],
        settings: ControlSettings | None = None,
        law: MakeLaw | None = None,
    ) -> None:
        self._settings = settings or ControlSettings()
        self.controller = Controller(self._settings, law)
        self.late = 0  # requests so far, over all servers
        self.speeds: list[float] = []  # the trainers' mean, in each second so far
        self._gpu = Device()
        self._servings = {Serving(s, self._gpu): job_id for job_id, s in enumerate(servers)}
        self._trainings = {
            Training(t, self._gpu): job_id for job_id, t in enumerate(trainers, len(servers))
        }
        self._arrivals = [
            (at_s, request, serving)
            for serving in self._servings
            for request, at_s in enumerate(serving.server.arrivals_s)
        ]
        self._arrivals.sort(key=lambda arrival: arrival[:2], reverse=True)
        self._open = len(self._arrivals)
        self._unscraped: dict[Serving, list[float]] = {
            serving: [] for serving in self._servings if not serving.server.events
        }
        self._scrape_s = 0.0 if self._unscraped else math.inf
        self._idle_s: dict[Serving, float] = {}  # when each will say that it is idle
        self._decide_s = 0.0
        self._paused = False
        self._paused_s = 0.0
        self._progress_s = 0.0
        self._unattainable: set[int] = set()
        self._threads = [(0.0, trainer.threads_pct) for trainer in trainers[:1]]
        for job_id, server in enumerate(servers):
            if server.slo and server.slo.signal == "itl":
                raise ColoError(f"{server.slo} can't be emulated; use an SLO on latency or ttft")
            if server.slo:
                self.controller.add_slo(job_id, server.slo, 0.0)
        for training in self._trainings:
            self._announce(training)

    def run_second(self) -> None:
        end_s = len(self.speeds) + 1.0
        while self._gpu.now_s < end_s:
            self._step(end_s)
        progress_s = fmean([training.progress_s for training in self._trainings] or [0.0])
        self.speeds.append(progress_s - self._progress_s)
        self._progress_s = progress_s
        if end_s % 10 == 0:
            self._unattainable.update(
                job_id
                for serving, job_id in self._servings.items()
                if self._state(serving) == "unattainable"
            )

    def finish(self, duration_s: float) -> list[Outcome]:
        """Run to the end, and then until the last request is answered."""
        seconds = math.ceil(duration_s)
        while len(self.speeds) < seconds:
            self.run_second()
        paused_pct = 100 * self._paused_s / len(self.speeds)
        while self._open:
            self.run_second()
        return [
            Outcome(
                serving.server.arrivals_s,
                serving.latencies_ms,
                self.speeds[:seconds],
                "unattainable" if job_id in self._unattainable else self._state(serving),
                paused_pct,
                self._relief_ms(serving),
                self._threads,
            )
            for serving, job_id in self._servings.items()
        ]

    def _step(self, end_s: float) -> None:
        gpu, arrivals = self._gpu, self._arrivals
        now_s = min(end_s, gpu.next_completion_s(), self._decide_s, self._scrape_s)
        if arrivals and arrivals[-1][0] < now_s:
            now_s = arrivals[-1][0]
        for training in self._trainings:
            now_s = min(now_s, training.wake_s)
        if self._idle_s:
            now_s = min(now_s, *self._idle_s.values())
        self._paused_s += self._paused * (now_s - gpu.now_s)
        for done in gpu.advance(now_s):
            job, request = done.tag
            if isinstance(job, Training):
                job.complete()
            else:
                self._complete(job, request, now_s)
        while arrivals and arrivals[-1][0] <= now_s:
            _, request, serving = arrivals.pop()
            serving.arrive(request)
            if serving.server.signals_busy:
                self._signal(serving, now_s, busy=True)
            if serving.server.events:
                self.controller.request_started(self._servings[serving], request, now_s)
                self._decide_s = now_s
        for training in self._trainings:
            if training.wake_s <= now_s:
                self._wake(training)
        for serving in [each for each, at_s in self._idle_s.items() if at_s <= now_s]:
            self._signal(serving, now_s, busy=False)
        if self._scrape_s <= now_s:
            self._scrape(now_s)
        if self._decide_s <= now_s:
            self._decide(now_s)

    def _signal(self, serving: Serving, now_s: float, *, busy: bool) -> None:
        self._idle_s.pop(serving, None)
        self.controller.gpu_busy(self._servings[serving], busy)
        self._decide_s = now_s

    def _complete(self, serving: Serving, launch: int, now_s: float) -> None:
        server, job_id = serving.server, self._servings[serving]
        begun, ended = serving.complete(launch)
        self._open -= len(ended)
        if server.signals_busy and serving.idle:
            self._idle_s[serving] = now_s + _IDLE_AFTER_S
        for request in begun if server.slo and server.slo.signal == "ttft" else ended:
            latency_ms = (now_s - server.arrivals_s[request]) * 1000
            serving.latencies_ms[request] = latency_ms
            self.late += server.slo is not None and latency_ms > server.slo.target_ms
            if server.events:
                self.controller.request_ended(job_id, request, now_s)
                self._decide_s = now_s
            else:
                self._unscraped[serving].append(latency_ms)

    def _scrape(self, now_s: float) -> None:
        for serving, latencies_ms in self._unscraped.items():
            counts = Counter(bisect_left(_EDGES_MS, ms) for ms in latencies_ms)
            edges = sorted({*counts, *(max(0, index - 1) for index in counts)})
            buckets = tuple((_EDGES_MS[index], counts[index]) for index in edges)
            window = Window(len(latencies_ms), sum(latencies_ms), buckets, serving.queue_depth)
            self.controller.scraped(self._servings[serving], window, now_s)
            latencies_ms.clear()
        self._scrape_s, self._decide_s = now_s + self._settings.scrape_s, now_s

    def _decide(self, now_s: float) -> None:
        self._paused, advice, self._decide_s = self.controller.decide(now_s)
        for training in self._trainings:
            if training.restarting:
                continue
            if advice and advice != training.threads_pct and training.trainer.can_restart:
                training.restart(advice)
                if self._threads[-1][1] != advice:
                    self._threads.append((now_s, advice))
            else:
                training.pause(self._paused)

    def _wake(self, training: Training) -> None:
        if training.restarting:
            self._announce(training)
            self._decide_s = self._gpu.now_s
        training.wake()

    def _announce(self, training: Training) -> None:
        job_id, trainer = self._trainings[training], training.trainer
        takes_turns = all(serving.server.user != trainer.user for serving in self._servings)
        self.controller.set_trainer(
            job_id,
            training.threads_pct,
            trainer.can_restart,
            self._gpu.now_s,
            takes_turns,
            trainer.gated,
        )

    def _state(self, serving: Serving) -> str | None:
        if serving.server.slo is None:
            return None
        return self.controller.status(self._servings[serving], self._gpu.now_s).state

    def _relief_ms(self, serving: Serving) -> float | None:
        if serving.server.slo is None:
            return None
        relief_s = self.controller.relief_s(self._servings[serving])
        return None if relief_s is None else relief_s * 1000
