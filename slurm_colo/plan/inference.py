"""The replay's books on inference: who shares with a server, and whose SLO that breaks.

It also stands in for the watchers, which measure each service's latency and move servers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slurm_colo.guard import giving_way
from slurm_colo.model import Latency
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

    def step(self, number: Ints, gpu: Ints, speed: Floats, now_s: float) -> Floats:
        """Count a step, and return each row's speed with the emulator's in place of the model's."""
        while self._changed:
            self._judge(self._changed.pop(), now_s - self._step_s)
        self._violated_steps[
            [
                server
                for each in self._violated.values()
                for server, violated in zip(each.servers, each.result.violated, strict=True)
                if violated
            ]
        ] += 1
        for each, company in list(self._unreported.items()):
            if now_s >= company.since_s + company.result.duration_s:
                self._tell(each, now_s)
        emulated = np.array([self._speeds.get(each, np.nan) for each in gpu.tolist()])
        return np.where(self._serves[number], 1.0, np.where(np.isnan(emulated), speed, emulated))

    def to_move(self, now_s: float) -> list[int]:
        """The servers that the watchers would evict now."""
        leaving = []
        for gpu, company in self._violated.items():
            result = company.result
            servers = [
                giving_way.Serving(
                    number,
                    self._began_s[number],
                    evictable=not self._jobs[number].request.interactive,
                    setbacks=int(self._moves[number]),
                    missed_s=(now_s - company.since_s - VERDICT_S) * violated,
                    meets_alone=self._meets_alone.get(number),
                    ever_on_time=on_time,
                )
                for number, violated, on_time in zip(
                    company.servers, result.violated, result.ever_on_time, strict=True
                )
            ]
            number = giving_way.server_to_move(servers, self._settings.evict_after_s)
            if number is not None:
                self._tell(gpu, now_s)
                self._moves[number] += 1
                leaving.append(number)
        return leaving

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
