"""What every job will do, in arrays that the loop can index, and what a watcher saw of it."""

import math

import numpy as np

from slurm_colo.placement.arrays import Floats
from slurm_colo.placement.profile import Digest, Load, steady_part, summarize, unbiased
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.workload import Trace, Workload


class Traces:
    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self._jobs, self._step_s, self._cluster = workload.jobs, workload.step_s, cluster
        # Jobs that repeat a run share its samples, unless each is seen differently.
        keys = [n if cluster.hides_load else job.trace for n, job in enumerate(self._jobs)]
        jobs = dict(zip(keys, self._jobs, strict=True))
        sizes = np.array([job.trace.load.size for job in jobs.values()])
        offsets = dict(zip(jobs, (sizes.cumsum() - sizes).tolist(), strict=True))
        self._offsets = [offsets[key] for key in keys]
        self.loads = np.concatenate([job.trace.load for job in jobs.values()])
        self.seen = self.loads.copy() if cluster.hides_load else self.loads
        if cluster.learns_memory:
            sized = [job.memory_mib(cluster.gpu_mem_mib) for job in jobs.values()]
            self.memory_mib = np.concatenate(sized)
        self._random = np.random.default_rng(cluster.shift_seed)
        self._summaries: dict[Trace, Load | None] = {}

    def begin(self, number: int) -> tuple[int, int]:
        """Where the job's samples begin, and how many there are."""
        return self._offsets[number], self._jobs[number].trace.load.size

    def digest(
        self,
        number: int,
        position: float,
        started_s: float,
        ran_s: float,
        out_of_memory_mib: int | None = None,
    ) -> Digest:
        """Of a run up to this sample. One that ran out of memory never held its last size."""
        trace, first = self._jobs[number].trace, self._offsets[number]
        end = first + min(math.ceil(position), trace.load.size)
        whole = end - first == trace.load.size and not self._cluster.hides_load
        load = (
            self._whole(trace, started_s)
            if whole
            else self._summary(unbiased(self.seen[first:end]), started_s)
        )
        peak_mib = None
        if self._cluster.learns_memory:
            peak_mib = int(self.memory_mib[first : end - bool(out_of_memory_mib)].max(initial=0))
        return Digest(ran_s, load, peak_mib, out_of_memory_mib)

    def digest_of_earlier(self, trace: Trace) -> Digest:
        peak_mib = None
        if self._cluster.learns_memory and trace.memory_mib is not None:
            peak_mib = int(trace.memory_mib.max())
        return Digest(trace.load.size * self._step_s, self._whole(trace, 0), peak_mib, None)

    def _whole(self, trace: Trace, started_s: float) -> Load | None:
        if trace in self._summaries:
            return self._summaries[trace]
        load = self._summary(trace.load, started_s)
        if load and load.daily is None:  # otherwise it depends on when the run started
            self._summaries[trace] = load
        return load

    def _summary(self, samples: Floats, started_s: float) -> Load | None:
        if self._cluster.shift_seed is not None:
            samples, part = samples.copy(), steady_part(samples, self._step_s)
            samples[part] = np.roll(samples[part], self._random.integers(samples.size))
        return summarize(samples, self._step_s, started_s)
