"""What every job will do, in arrays that the loop can index, and what a watcher saw of it."""

import math
from functools import lru_cache

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.profile import Digest, Load, steady_part, summarize, unbiased
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.workload import Trace, Workload

_AS_IT_WAS, _UNSEEN = 0, 255  # otherwise what was seen of a sample is 1 + its percent


class Traces:
    """`loads` and `memory_mib` hold each distinct run once, and a steady one as one sample."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self._jobs, self._step_s, self._cluster = workload.jobs, workload.step_s, cluster
        places: dict[tuple[Trace, int | None], tuple[int, int]] = {}
        loads, sizes_mib, offset, spans = [], [], 0, []
        for job in self._jobs:
            trace, declared_mib = job.trace, job.request.options.mem_mib
            if (key := (trace, declared_mib if trace.memory_mib is None else None)) not in places:
                memory_mib = job.memory_mib(cluster.gpu_mem_mib)
                stride = int(trace.load.strides != (0,) or memory_mib.strides != (0,))
                places[key], kept = (offset, stride), trace.load.size if stride else 1
                loads.append(trace.load[:kept])
                sizes_mib.append(memory_mib[:kept])
                offset += kept
            spans.append((*places[key], trace.load.size))
        self.loads, self.memory_mib = np.concatenate(loads), np.concatenate(sizes_mib)
        lengths = np.array([length for *_, length in spans])
        self._spans = np.column_stack([spans, lengths.cumsum() - lengths])
        self._seen = np.zeros(lengths.sum(), np.uint8)  # its pages cost nothing until written
        self._misread = np.zeros(len(self._jobs), bool)
        self._random = np.random.default_rng(cluster.shift_seed)
        self._summaries: dict[Trace, Load | None] = {}
        self._steady = lru_cache(maxsize=4096)(self._steady_summary)

    def begin(self, number: int, position: float) -> list[int]:
        """Where the job's samples begin, how far apart they lie, and how many there are."""
        offset, stride, length, first = self._spans[number].tolist()
        if self._misread[number]:
            self._seen[first + int(position) : first + length] = _AS_IT_WAS
        return [offset, stride, length]

    def note(self, numbers: Ints, positions: Ints, loads: Floats) -> None:
        """What was seen of these jobs instead of their loads. NaN is unknown."""
        codes = np.where(np.isnan(loads), _UNSEEN, 1.5 + 100 * loads)
        self._seen[self._spans[numbers, 3] + positions] = codes
        self._misread[numbers] = True

    def digest(
        self,
        number: int,
        start: float,
        position: float,
        started_s: float,
        ran_s: float,
        out_of_memory_mib: int | None = None,
    ) -> Digest:
        """Of a run between these samples. One that ran out of memory never held its last size."""
        offset, stride, length, first = self._spans[number].tolist()
        trace, begin, end = self._jobs[number].trace, int(start), min(math.ceil(position), length)
        if self._misread[number]:
            codes = self._seen[first + begin : first + end]
            seen = np.where(codes == _UNSEEN, np.nan, (codes - 1.0) / 100)
            samples = np.where(codes == _AS_IT_WAS, trace.load[begin:end], seen)
            load = self._summary(unbiased(samples), started_s)
        elif not stride:
            load = self._steady(float(self.loads[offset]), end - begin)
        elif end - begin == length:
            load = self._whole(trace, started_s)
        else:
            load = self._summary(trace.load[begin:end], started_s)
        peak_mib = None
        if self._cluster.learns_memory:
            held = end - bool(out_of_memory_mib)
            sizes_mib = self.memory_mib[offset + stride * begin : offset + (held if stride else 1)]
            peak_mib = int(sizes_mib.max(initial=0)) if held > begin else 0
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

    def _steady_summary(self, load: float, steps: int) -> Load | None:
        return summarize(np.full(steps, load), self._step_s, 0)

    def _summary(self, samples: Floats, started_s: float) -> Load | None:
        if self._cluster.shift_seed is not None:
            samples, part = samples.copy(), steady_part(samples, self._step_s)
            samples[part] = np.roll(samples[part], self._random.integers(samples.size))
        return summarize(samples, self._step_s, started_s)
