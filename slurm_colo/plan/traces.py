"""What every job will do, in arrays that the loop can index, and what a watcher saw of it."""

from array import array
from functools import lru_cache

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.profile import (
    LONG_RUN_S,
    Digest,
    Load,
    steady_part,
    summarize,
    unbiased,
)
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.workload import Trace, Workload

_SCALE, _UNKNOWN = 10_000, 0xFFFF  # what is seen is kept as the history keeps it
_LOADS = np.append(np.arange(_SCALE + 1) / 100 / 100, np.nan)  # by code, with any beyond unknown
_MOST_SLOWED = 2  # of a run that takes longer than so many times its length, the end is not kept
_SPARE_STEPS = 16


class Traces:
    """`loads` and `memory_mib` hold a steady run as one sample, and any other only once."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self._step_s, self._cluster = workload.step_s, cluster
        offsets: dict[tuple[Trace, int | None], int] = {}
        loads, sizes_mib, spans = array("d"), array("d"), array("q")
        for job in workload.jobs:
            trace, memory_mib = job.trace, job.memory_mib(cluster.gpu_mem_mib)
            key = trace, job.request.options.mem_mib if trace.memory_mib is None else None
            if trace.load.strides == memory_mib.strides == (0,):
                offset, stride = len(loads), 0
                loads.append(trace.load[0])
                sizes_mib.append(memory_mib[0])
            else:
                offset, stride = offsets.setdefault(key, len(loads)), 1
                if offset == len(loads):
                    loads.frombytes(trace.load.astype(float).tobytes())
                    sizes_mib.frombytes(memory_mib.astype(float).tobytes())
            spans.extend((offset, stride, trace.load.size, 0, 0))
        self.loads, self.memory_mib = np.frombuffer(loads), np.frombuffer(sizes_mib)
        self._spans = np.frombuffer(spans, np.int64).reshape(-1, 5)
        room = _MOST_SLOWED * self._spans[:, 2] + _SPARE_STEPS
        self._spans[:, 3], self._spans[:, 4] = room.cumsum() - room, room.cumsum() - 1
        self._seen = np.zeros(room.sum(), np.uint16)
        self._random = np.random.default_rng(cluster.shift_seed)
        self._short = lru_cache(maxsize=8192)(self._of_seen)

    def span(self, number: int) -> list[int]:
        """Its first sample, their distance and their count; and the room for what is seen of it."""
        span: list[int] = self._spans[number].tolist()
        return span

    def note(self, at: Ints, loads: Floats) -> None:
        """What was seen. NaN is unknown."""
        self._seen[at] = np.fmin(_SCALE * loads + 0.5, _UNKNOWN)

    def load_seen(self, number: int, started_s: float, steps: int) -> Load | None:
        *_, first, last = self.span(number)
        seen = self._seen[first : min(first + steps, last + 1)].tobytes()
        if steps * self._step_s < LONG_RUN_S and self._cluster.shift_seed is None:
            return self._short(seen, 0)
        return self._of_seen(seen, started_s)

    def digest_of_earlier(self, trace: Trace, started_s: float) -> Digest:
        peak_mib = None if trace.memory_mib is None else int(trace.memory_mib.max())
        load = self._summary(trace.load, 0)
        return Digest(trace.load.size * self._step_s, load, peak_mib, None, started_s)

    def _of_seen(self, seen: bytes, started_s: float) -> Load | None:
        samples = _LOADS.take(np.frombuffer(seen, np.uint16), mode="clip")
        return self._summary(unbiased(samples), started_s)

    def _summary(self, samples: Floats, started_s: float) -> Load | None:
        if self._cluster.shift_seed is not None:
            samples, part = samples.copy(), steady_part(samples, self._step_s)
            samples[part] = np.roll(samples[part], self._random.integers(samples.size))
        return summarize(samples, self._step_s, started_s)
