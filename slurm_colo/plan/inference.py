"""The replay's books on inference: who shares with a server, and whose SLO that breaks.

It also stands in for the watchers, which measure each service's latency.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slurm_colo.guard import Evict, SloView
from slurm_colo.model import Cause, Latency
from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.plan import pairings
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.outcome import Serving
from slurm_colo.plan.workload import Job
from slurm_colo.slo.tracker import VERDICT_S


@dataclass(slots=True)
class _Company:
    """A GPU's tenants, for as long as they stay the same."""

    servers: list[int]
    trained: bool
    result: pairings.Result
    since_s: float


class Inference:
    def __init__(
        self,
        jobs: Sequence[Job],
        step_s: float,
        cluster: Cluster,
        close_to_training: Callable[[int, bool], None],
        report: Callable[[int, Latency], None],
    ) -> None:
        self._jobs, self._step_s, self._settings = jobs, step_s, cluster.control
        self._min_run_s = cluster.history.min_run_s
        self._close, self._report = close_to_training, report
        self._tenants: dict[int, set[int]] = defaultdict(set)
        self._changed: set[int] = set()
        self._speeds: dict[int, float] = {}  # of the training on each GPU that has a server
        self._violated: dict[int, _Company] = {}  # by GPU
        self._unreported: dict[int, _Company] = {}
        self._serves = np.array([job.service is not None for job in jobs])
        self._violated_steps, self._began_s = np.zeros((2, len(jobs)))
        self._moves = np.zeros(len(jobs), np.intp)
        self._meets_alone: dict[int, bool] = {}  # by running job, as seen in this run
        self.beside = np.zeros(len(jobs), bool)  # the jobs that ever shared with a server

    def move(self, number: int, gpus: Iterable[int], now_s: float) -> None:
        """The job starts or ends on these GPUs."""
        self._began_s[number] = now_s
        self._meets_alone.pop(number, None)
        for gpu in gpus:
            self._tenants[gpu] ^= {number}
            self._changed.add(gpu)

    def leave(self, number: int, gpus: Sequence[int], now_s: float, eviction: Evict | None) -> None:
        if eviction and eviction.cause is Cause.SLO:
            self._moves[number] += 1
            for gpu in gpus:
                self._tell(gpu, now_s)
        self.move(number, gpus, now_s)

    def look(self, now_s: float) -> dict[int, SloView]:
        """Count the step that ends now. Returns how each server fares whose SLO is being missed."""
        while self._changed:
            self._judge(self._changed.pop(), now_s - self._step_s)
        views = {}
        for company in self._violated.values():
            result, missed_s = company.result, now_s - company.since_s - VERDICT_S
            each = zip(company.servers, result.violated, result.ever_on_time, strict=True)
            for number, violated, on_time in each:
                if violated:
                    views[number] = SloView(missed_s, self._meets_alone.get(number), on_time)
        self._violated_steps[list(views)] += 1
        for gpu, company in list(self._unreported.items()):
            if now_s >= company.since_s + company.result.duration_s:
                self._tell(gpu, now_s)
        return views

    def speeds(self, number: Ints, gpu: Ints, speed: Floats) -> Floats:
        """Each row's, with the emulator's in place of the model's."""
        emulated = np.array([self._speeds.get(each, np.nan) for each in gpu.tolist()])
        return np.where(self._serves[number], 1.0, np.where(np.isnan(emulated), speed, emulated))

    def outcome(self, away_steps: Floats) -> Serving:
        """`away_steps`: each job's time in the queue after a move, in which it answers nobody."""
        steps, violated_steps, hopeless = 0, 0.0, 0
        for job, violated in zip(self._jobs, self._violated_steps + away_steps, strict=True):
            if job.service and (slo := job.request.options.slo):
                steps += job.trace.load.size
                violated_steps += min(float(violated), job.trace.load.size)
                hopeless += not pairings.meets_alone(job.service, slo)
        moved_pct = 100 * float(np.mean(self._moves[self._serves] > 0))
        return Serving(100 * violated_steps / steps if steps else 0.0, hopeless, moved_pct)

    def _judge(self, gpu: int, now_s: float) -> None:
        jobs, present = self._jobs, self._tenants[gpu]
        servers = [n for n in present if jobs[n].service]
        for by_gpu in self._speeds, self._violated, self._unreported:
            by_gpu.pop(gpu, None)
        if not servers:
            self._close(gpu, False)
            return
        servers.sort(key=lambda n: (repr(jobs[n].service), str(jobs[n].request.options.slo), n))
        trainers = [jobs[n] for n in present if not jobs[n].service]
        pairing = pairings.pairing_of([jobs[n] for n in servers], trainers)
        result = pairings.run(pairing, self._settings)
        result = pairings.within_slowdowns(result, [jobs[n] for n in servers], trainers)
        self._unreported[gpu] = company = _Company(servers, bool(trainers), result, now_s)
        self._speeds[gpu] = result.training_speed
        if any(result.violated):
            self._violated[gpu] = company
        self._close(gpu, result.unattainable and len(present) > 1)
        self.beside[list(present)] |= len(present) > 1

    def _tell(self, gpu: int, now_s: float) -> None:
        if not (company := self._unreported.pop(gpu, None)):
            return
        jobs = [self._jobs[number] for number in company.servers]
        loads_pct = [min(100.0, 100 * job.service.load) for job in jobs if job.service]
        for number, job, own_pct, latency_ms in zip(
            company.servers, jobs, loads_pct, company.result.latencies_ms, strict=True
        ):
            if (slo := job.request.options.slo) and math.isfinite(latency_ms):
                others_pct = min(100.0, sum(loads_pct) - own_pct)
                seen = Latency(slo.statistic, latency_ms, own_pct, others_pct, company.trained)
                if now_s >= self._began_s[number] + self._min_run_s:
                    self._report(number, seen)
                if len(jobs) == 1 and (latency_ms <= slo.target_ms or not company.trained):
                    self._meets_alone[number] = latency_ms <= slo.target_ms
