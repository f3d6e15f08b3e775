"""The replay's stand-in for the dispatcher. It is told of a run only as the run happens."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.placement import Decision, Demand, Fleet, Profile
from slurm_colo.placement.profile import MAX_RUNS, Digest, combine
from slurm_colo.replay.workload import Program, Request

_BACKFILL_DEPTH = 8  # waiting jobs that may be passed over in one round


class Start(NamedTuple):
    number: int  # the job's place in the workload
    decisions: list[Decision]
    gpus: list[int]
    handles: list[int]


class History:
    """The newest runs of each program, and under its bare name those with any arguments."""

    def __init__(self) -> None:
        self._runs: dict[Program | str, deque[Digest]] = defaultdict(lambda: deque(maxlen=MAX_RUNS))
        self._profiles: dict[Program | str, Profile] = {}

    def record(self, program: Program, digest: Digest) -> None:
        for key in program, program.name:
            self._runs[key].appendleft(digest)
            self._profiles.pop(key, None)

    def profile(self, program: Program) -> Profile | None:
        similar = program not in self._runs
        key = program.name if similar else program
        if key in self._runs and key not in self._profiles:
            self._profiles[key] = combine(list(self._runs[key]), similar=similar)
        return self._profiles.get(key)


class Scheduler:
    """Starts jobs in order of submission. With no limit on `gpus` none ever waits."""

    def __init__(
        self, settings: PlacementSettings, gpu_mem_mib: int, gpus: int | None, shards: int | None
    ) -> None:
        self.history = History()
        self.fleet = Fleet([gpu_mem_mib] * (gpus or 0), settings, shards=shards)
        self.waiting: deque[tuple[int, Request]] = deque()
        self._gpu_mem_mib, self._elastic = gpu_mem_mib, gpus is None
        self._largest_first = settings.policy in ("cbp", "pp")

    def submit(self, arrivals: list[tuple[int, Request]]) -> None:
        if self._largest_first and len(arrivals) > 1:
            arrivals = sorted(arrivals, key=lambda each: -self._demand(each[1]).load.p80)
        self.waiting.extend(arrivals)

    def start_jobs(self) -> Iterator[Start]:
        passed_over: list[tuple[int, Request]] = []
        while self.waiting and len(passed_over) < _BACKFILL_DEPTH:
            number, request = self.waiting.popleft()
            if start := self._start(number, request):
                yield start
            else:
                passed_over.append((number, request))
        self.waiting.extendleft(reversed(passed_over))

    def finish(self, number: int, gpus: list[int]) -> None:
        for gpu in gpus:
            self.fleet.remove(str(number), gpu)

    def _demand(self, request: Request) -> Demand:
        demand = Demand.of(request.options, self.history.profile(request.program))
        return replace(demand, ranks=request.gpus) if request.gpus > 1 else demand

    def _start(self, number: int, request: Request) -> Start | None:
        demand = self._demand(request)
        decisions: list[Decision] = []
        gpus: list[int] = []
        while len(gpus) < request.gpus:
            eligible = np.ones(len(self.fleet), bool)
            eligible[gpus] = False
            decision = self.fleet.decide(demand, eligible)
            if decision.gpu is not None:
                decisions.append(decision)
                gpus.append(decision.gpu)
            elif self._elastic:
                self.fleet.extend([self._gpu_mem_mib] * max(len(self.fleet) // 8, 8))
            else:
                return None
        handles = [self.fleet.add(str(number), gpu, demand) for gpu in gpus]
        return Start(number, decisions, gpus, handles)
