"""The replay loop: jobs arrive, the scheduler places them, and every job advances one step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from slurm_colo.config import ControlSettings, PlacementSettings
from slurm_colo.config.fairness import FairnessSettings
from slurm_colo.lab.replay import interference
from slurm_colo.lab.replay.inference import Inference
from slurm_colo.lab.replay.outcome import Outcome
from slurm_colo.lab.replay.scheduler import Scheduler, Start
from slurm_colo.lab.replay.workload import Trace, Workload
from slurm_colo.model import ColoError, printable
from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.demand import SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING
from slurm_colo.placement.profile import Digest, steady_part, summarize


@dataclass(frozen=True, slots=True)
class Cluster:
    """The cluster that a workload is replayed on. The last four fields test our assumptions."""

    gpu_mem_mib: int
    gpus: int | None = None  # None: as many as it takes
    fairness: FairnessSettings = field(default_factory=FairnessSettings, kw_only=True)
    control: ControlSettings = field(default_factory=ControlSettings, kw_only=True)
    shards: int | None = None
    speed: interference.Speed = interference.proportional
    shift_seed: int | None = None  # show policies every earlier run rotated at random
    blind_while_sharing: bool = False  # as when load cannot be told apart by process


def replay(
    workload: Workload,
    settings: PlacementSettings,
    cluster: Cluster,
    on_finish: Callable[[int], object] = lambda jobs: None,
) -> Outcome:
    """`on_finish` is told how many jobs have just ended."""
    widest = max((job.request for job in workload.jobs), key=lambda request: request.gpus)
    if cluster.gpus and widest.gpus > cluster.gpus:
        raise ColoError(
            f"job {printable(widest.job_id)} needs {widest.gpus} GPUs and the cluster has "
            f"{cluster.gpus}; raise --gpus"
        )
    return _Replay(workload, settings, cluster).run(on_finish)


class _Running:
    """A row for each running job on each of its GPUs."""

    def __init__(self) -> None:
        self.columns: Ints = np.zeros((5, 0), np.intp)
        self.position: Floats = np.zeros(0)  # in samples

    def add(self, rows: list[tuple[int, int, int, int, int]]) -> None:
        self.columns = np.concatenate([self.columns, np.array(rows).T], axis=1)
        self.position = np.concatenate([self.position, np.zeros(len(rows))])

    def keep(self, rows: Ints) -> None:
        self.columns, self.position = self.columns.take(rows, axis=1), self.position[rows]


class _Replay:
    def __init__(self, workload: Workload, settings: PlacementSettings, cluster: Cluster) -> None:
        self._jobs, self._step_s, self._cluster = workload.jobs, workload.step_s, cluster
        self._scheduler = Scheduler(
            settings, cluster.gpu_mem_mib, cluster.gpus, cluster.shards, cluster.fairness
        )
        self._random = np.random.default_rng(cluster.shift_seed)
        self._digests: dict[Trace, Digest] = {}
        for program, trace in workload.history:
            self._scheduler.history.record(program, self._digest(trace, started_s=0))

        traces = list(dict.fromkeys(job.trace for job in self._jobs))
        self._loads = np.concatenate([trace.load for trace in traces])
        sizes = np.array([trace.load.size for trace in traces])
        self._offsets = dict(zip(traces, (sizes.cumsum() - sizes).tolist(), strict=True))
        self._running = _Running()
        self._multi_gpu = any(job.request.gpus > 1 for job in self._jobs)

        fleet = self._scheduler.fleet
        self._inference = Inference(self._jobs, fleet, cluster.control) if workload.serves else None

        count = len(self._jobs)
        self._arrival = [math.ceil(job.request.submit_s / self._step_s) for job in self._jobs]
        self._start, self._end = np.zeros((2, count))
        self._gpus: list[list[int]] = [[] for _ in range(count)]
        self._shared = np.zeros(count, bool)
        self._correlations: list[float] = []
        self._in_use: list[tuple[int, int]] = []  # a step, and the GPUs in use from then on

    def run(self, on_finish: Callable[[int], object]) -> Outcome:
        arrived = step = finished = 0
        while arrived < len(self._jobs) or self._running.position.size or finished:
            if not self._running.position.size and not finished:
                step = self._arrival[arrived]
            first = arrived
            while arrived < len(self._jobs) and self._arrival[arrived] <= step:
                arrived += 1
            if finished or arrived > first:
                self._scheduler.submit([(n, self._jobs[n].request) for n in range(first, arrived)])
                self._place(step)
            step += 1
            if finished := self._advance(step):
                on_finish(finished)
        return self._outcome()

    def _place(self, step: int) -> None:
        free_gpus = (self._cluster.gpus or 0) - self._busy_gpus()
        starts = self._scheduler.start_jobs(step * self._step_s, free_gpus)
        rows = [row for start in starts for row in self._begin(start, step)]
        if rows:
            self._running.add(rows)
        self._in_use.append((step, self._busy_gpus()))

    def _busy_gpus(self) -> int:
        return int(np.count_nonzero(np.bincount(self._running.columns[1])))

    def _begin(self, start: Start, step: int) -> list[tuple[int, int, int, int, int]]:
        number, trace = start.number, self._jobs[start.number].trace
        self._start[number], self._gpus[number] = step, start.gpus
        if self._inference:
            self._inference.move(number, start.gpus)
        for decision in start.decisions:
            for neighbour in decision.neighbours:
                self._shared[number] = self._shared[int(neighbour)] = True
            if decision.correlation is not None:
                self._correlations.append(decision.correlation)
        return [
            (number, gpu, handle, self._offsets[trace], trace.load.size)
            for gpu, handle in zip(start.gpus, start.handles, strict=True)
        ]

    def _advance(self, step: int) -> int:
        """Run every job for one step. Returns how many ended."""
        running = self._running
        number, gpu, handle, offset, length = running.columns
        load = self._loads[offset + running.position.astype(np.intp)]
        speed = self._cluster.speed(np.bincount(gpu, load)[gpu], load)
        if self._inference:
            speed = self._inference.step(number, gpu, speed)
        if self._multi_gpu and number.size:  # a job keeps the pace of its slowest GPU
            firsts = np.diff(number, prepend=-1) != 0
            speed = np.minimum.reduceat(speed, firsts.nonzero()[0])[firsts.cumsum() - 1]
        running.position += speed
        if self._cluster.blind_while_sharing:
            load[np.bincount(gpu)[gpu] > 1] = np.nan
        self._scheduler.fleet.advance(handle, load, self._step_s)

        done = running.position >= length
        if not done.any():
            return 0
        ended = dict.fromkeys(number[done].tolist())
        for each in ended:
            self._finish(each, step)
        running.keep((~done).nonzero()[0])
        return len(ended)

    def _finish(self, number: int, step: int) -> None:
        job = self._jobs[number]
        self._end[number] = step
        if self._inference:
            self._inference.move(number, self._gpus[number])
        self._scheduler.finish(number, job.request, self._gpus[number])
        if not (self._cluster.blind_while_sharing and self._shared[number]):
            digest = self._digest(job.trace, self._start[number] * self._step_s)
            self._scheduler.history.record(job.request.program, digest)

    def _digest(self, trace: Trace, started_s: float) -> Digest:
        if trace in self._digests:
            return self._digests[trace]
        samples = trace.load
        if self._cluster.shift_seed is not None:
            samples, part = samples.copy(), steady_part(samples, self._step_s)
            samples[part] = np.roll(samples[part], self._random.integers(samples.size))
        load = summarize(samples, self._step_s, started_s)
        digest = Digest(samples.size * self._step_s, load, None, None)
        if load and load.daily is None:  # otherwise it depends on when the run started
            self._digests[trace] = digest
        return digest

    def _outcome(self) -> Outcome:
        steps, in_use = np.array(self._in_use).T
        arrival = np.array(self._arrival)
        slowdown = (self._end - arrival) / [job.trace.load.size for job in self._jobs]
        beside = self._inference.beside if self._inference else False
        usual = np.where(beside, SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING)
        own = np.array([job.request.options.slowdown or 0 for job in self._jobs])
        budget = np.where(own, own, usual)
        return Outcome(
            times_s=steps * self._step_s,
            in_use=in_use,
            gpus=self._gpus,
            start_s=self._start * self._step_s,
            wait_s=(self._start - arrival) * self._step_s,
            slowdown=slowdown,
            late=slowdown > budget,
            shared=self._shared,
            correlations=np.array(self._correlations),
            serving=self._inference.outcome() if self._inference else None,
        )
