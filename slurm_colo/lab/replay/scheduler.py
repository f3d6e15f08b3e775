"""The replay's stand-in for the dispatcher. It is told of a run only as the run happens."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.config.fairness import FairnessSettings
from slurm_colo.lab.replay.order import FinishTimeOrder, SubmissionOrder
from slurm_colo.lab.replay.workload import Program, Request
from slurm_colo.placement import Decision, Demand, Fleet, Profile
from slurm_colo.placement.profile import MAX_RUNS, Digest, combine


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
    """With no limit on `gpus` no job ever waits."""

    def __init__(
        self,
        settings: PlacementSettings,
        gpu_mem_mib: int,
        gpus: int | None,
        shards: int | None,
        fairness: FairnessSettings,
    ) -> None:
        self.history = History()
        self.fleet = Fleet([gpu_mem_mib] * (gpus or 0), settings, shards=shards)
        fair = fairness.order == "finish-time-fair"
        self._order = FinishTimeOrder(fairness, gpus) if fair and gpus else SubmissionOrder()
        self._gpu_mem_mib, self._elastic = gpu_mem_mib, gpus is None
        self._largest_first = settings.policy in ("cbp", "pp")

    def submit(self, arrivals: list[tuple[int, Request]]) -> None:
        if self._largest_first and len(arrivals) > 1:
            arrivals = sorted(arrivals, key=lambda each: -self._demand(each[1]).load.p80)
        for entry in arrivals:
            self._order.add(entry)

    def start_jobs(self, now_s: float, free_gpus: int) -> list[Start]:
        starts = []

        def try_to_start(number: int, request: Request) -> bool:
            if start := self._start(number, request):
                starts.append(start)
            return start is not None

        self._order.serve(try_to_start, now_s, free_gpus)
        return starts

    def finish(self, number: int, request: Request, gpus: list[int]) -> None:
        self._order.finish(request)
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
