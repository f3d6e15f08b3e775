"""A workload. What a policy may know of a job is kept apart from what the job will do."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slurm_colo.model import Options
from slurm_colo.placement.arrays import Floats

MOST_JOB_GPUS = 10_000
MOST_STEPS = 10**7  # of one job
MEAN_OF_PEAK = 0.5  # in three sets of real traces, mean load was 0.50 to 0.53 of the peak


class Program(NamedTuple):
    """The history's key. Until these arguments have run, the name's other runs stand in."""

    name: str
    arguments: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """What a run does alone: its load, 0 to 1, at each step, and its memory where that is known."""

    load: Floats
    memory_mib: Floats | None = None
    is_peak: bool = False  # its load is the highest that was read, and its mean is not known


def steady(load: float, steps: int, memory_mib: float | None, *, is_peak: bool = False) -> Trace:
    """It takes no more room for being long."""
    sizes_mib = None if memory_mib is None else _repeated(memory_mib, steps)
    return Trace(_repeated(load, steps), sizes_mib, is_peak)


@lru_cache(maxsize=2**16)
def _repeated(value: float, steps: int) -> Floats:
    return np.ndarray((steps,), np.float64, struct.pack("d", value), strides=(0,))


@dataclass(frozen=True, slots=True)
class Request:
    """All that is known of a job when it is submitted."""

    job_id: str
    program: Program
    submit_s: float
    gpus: int
    options: Options
    user: str = ""
    interactive: bool = False  # srun or salloc: it has no history, and cannot be requeued
    time_limit_min: int | None = None
    restartable: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Arrivals:
    """A trace of requests, read once however many jobs name it."""

    name: str
    times_s: list[float] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Service:
    """What an inference job is asked to do. Without a trace, requests arrive at random."""

    service_ms: float
    rate_per_s: float
    trace: Arrivals | None = None

    @property
    def load(self) -> float:
        return self.service_ms * self.rate_per_s / 1000


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    trace: Trace
    service: Service | None = None

    def memory_mib(self, gpu_mem_mib: int) -> Floats:
        """At each step. Without a series it holds its peak throughout, or else a whole GPU."""
        if self.trace.memory_mib is not None:
            return self.trace.memory_mib
        return _repeated(self.request.options.mem_mib or gpu_mem_mib, self.trace.load.size)


@dataclass(frozen=True, slots=True)
class Workload:
    step_s: float
    jobs: list[Job]  # in order of submission
    history: list[tuple[Program, Trace]]  # earlier runs, oldest first
    names_arguments: bool = False  # then it can be replayed with nothing declared
    notes: Sequence[str] = ()  # on what was left out or changed

    @property
    def serves(self) -> bool:
        return any(job.service for job in self.jobs)

    @property
    def gpu_hours_alone(self) -> float:
        steps = sum(job.request.gpus * job.trace.load.size for job in self.jobs)
        return steps * self.step_s / 3600

    def with_usual_means(self) -> "Workload":
        """Where only a run's peak load is known, it gets the mean that such runs usually have."""
        lighter = {
            trace: Trace(_repeated(trace.load[0] * MEAN_OF_PEAK, trace.load.size), trace.memory_mib)
            for trace in {job.trace for job in self.jobs if job.trace.is_peak}
        }
        jobs = [Job(job.request, lighter.get(job.trace, job.trace)) for job in self.jobs]
        return replace(self, jobs=jobs)

    def peak_gpus_unshared(self) -> int:
        """With GPUs of its own for each job, and no waiting."""
        jobs = self.jobs
        firsts = np.ceil(np.array([job.request.submit_s for job in jobs]) / self.step_s)
        ends = firsts + [job.trace.load.size for job in jobs]
        gpus = np.array([job.request.gpus for job in jobs])
        order = np.concatenate([ends, firsts]).argsort(kind="stable")  # at a tie, ends go first
        return int(np.concatenate([-gpus, gpus])[order].cumsum().max())

    def bound_gpu_hours(self, gpu_mem_mib: int) -> float:
        """No placement can do with less than all the work, or all the memory held over time."""
        work = sum(job.request.gpus * float(job.trace.load.sum()) for job in self.jobs)
        memory = sum(
            job.request.gpus * job.trace.load.size * (job.request.options.mem_mib or gpu_mem_mib)
            for job in self.jobs
        )
        return max(work, memory / gpu_mem_mib) * self.step_s / 3600


def resample(
    times_s: Floats, loads: Floats, end_s: float, step_s: float, memory_mib: Floats | None = None
) -> Trace:
    """Put samples on steps. Unknown loads (NaN) get the run's mean, or if all are, full load."""
    known = ~np.isnan(loads)
    loads = np.where(known, loads, loads[known].mean() if known.any() else 1.0)
    middles_s = (np.arange(max(round(end_s / step_s), 1)) + 0.5) * step_s
    at = np.searchsorted(times_s, middles_s, side="right") - 1
    if memory_mib is None or np.isnan(memory_mib).all():
        return Trace(loads[at])
    return Trace(loads[at], np.nan_to_num(memory_mib, nan=np.nanmax(memory_mib))[at])
