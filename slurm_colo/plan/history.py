"""What the dispatcher would know of each job's needs: earlier runs, and running ones so far."""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slurm_colo.model import Latency, Slo
from slurm_colo.placement import Profile
from slurm_colo.placement.headroom import Headroom, learn
from slurm_colo.placement.profile import (
    MEASURED_RUNS,
    RECENT_RUNS,
    Digest,
    best_profile,
    combine,
    runs_that_count,
)
from slurm_colo.plan.workload import Program

_Entry = tuple[float, int, Program, Digest]  # when it started, and its place among those stored
_NO_RUNS = np.zeros(0)

# The same runs give the same profile, and so a demand that has been worked out already.
_combine = lru_cache(maxsize=1024)(combine)


class Sibling(NamedTuple):
    program: Program
    number: int
    peak_mib: int


class History:
    """`running` gives the jobs of a program's name that have run long enough to count.

    `so_far` gives such a job's run.
    """

    def __init__(
        self, running: Callable[[str], Sequence[Sibling]], so_far: Callable[[int], Digest]
    ) -> None:
        self._running, self._so_far = running, so_far
        # By program, and under its bare name with any arguments; and the same with a known load.
        self._recent: dict[Program | str, list[_Entry]] = defaultdict(list)
        self._measured: dict[Program | str, list[_Entry]] = defaultdict(list)
        self._profiles: dict[str, dict[Program, Profile | None]] = defaultdict(dict)
        self._count = 0
        self._serving: dict[Program, dict[int, list[Latency]]] = defaultdict(dict)  # by job
        self._served: dict[Program, deque[list[Latency]]] = defaultdict(
            lambda: deque(maxlen=RECENT_RUNS)
        )
        self._headrooms: dict[Program, dict[Slo, Headroom]] = defaultdict(dict)

    def record(self, program: Program, digest: Digest) -> None:
        self._count += 1
        entry = digest.started_s, self._count, program, digest
        for key in program, program.name:
            insort(recent := self._recent[key], entry)
            del recent[:-RECENT_RUNS]
            if digest.load:
                insort(measured := self._measured[key], entry)
                del measured[:-MEASURED_RUNS]
        self._profiles.pop(program.name, None)

    def profile(self, program: Program) -> Profile | None:
        known = self._profiles[program.name]
        if program not in known:
            known[program] = self._stored(program)
        stored, running = known[program], self._running(program.name)
        if not running:
            return stored

        def siblings(same_arguments: bool) -> Sequence[Sibling]:
            return [e for e in running if e.program == program] if same_arguments else running

        def largest(same_arguments: bool) -> Profile | None:
            peaks_mib = [each.peak_mib for each in siblings(same_arguments)]
            return Profile(_NO_RUNS, None, max(peaks_mib), None, None) if peaks_mib else None

        def whole(same_arguments: bool) -> Profile | None:
            digests = tuple(self._so_far(each.number) for each in siblings(same_arguments))
            return _combine(digests, similar=not same_arguments, running=True) if digests else None

        # Sizes decide whether the running jobs count. Their loads are dear, and seldom needed.
        return stored if best_profile(stored, largest) is stored else best_profile(stored, whole)

    def add_latency(self, program: Program, job: int, latency: Latency) -> None:
        if latency not in (own := self._serving[program].setdefault(job, [])):
            own.append(latency)
            self._headrooms.pop(program, None)

    def close_latencies(self, program: Program, job: int) -> None:
        if own := self._serving.get(program, {}).pop(job, None):
            self._served[program].append(own)
            self._headrooms.pop(program, None)

    def headroom(self, program: Program, slo: Slo) -> Headroom:
        known = self._headrooms[program]
        if slo not in known:
            runs = *self._served[program], *self._serving[program].values()
            known[slo] = learn(slo, (each for run in runs for each in run))
        return known[slo]

    def _stored(self, program: Program) -> Profile | None:
        def newest(same_arguments: bool, measured: bool, count: int) -> list[_Entry]:
            runs = self._measured if measured else self._recent
            return runs.get(program if same_arguments else program.name, [])[-count:]

        unique = {entry[1]: entry for entry in runs_that_count(newest)}
        entries = unique.values()
        if not entries:
            return None
        similar = any(entry[2] != program for entry in entries)
        return _combine(tuple(entry[3] for entry in entries), similar=similar)
