"""The replay's waiting jobs, in either of the dispatcher's orders."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import islice

from slurm_colo.config.fairness import FairnessSettings
from slurm_colo.lab.replay.workload import Request
from slurm_colo.placement.fairness import LOOKAHEAD, Contender, expected_s, turns

Entry = tuple[int, Request]  # a job's place in the workload, and its request
Starter = Callable[[int, Request], bool]  # starts the job if it fits

_BACKFILL_DEPTH = 8  # waiting jobs that may be passed over in one round


class SubmissionOrder:
    """Slurm's priority, where nothing but age counts."""

    def __init__(self) -> None:
        self._waiting: deque[Entry] = deque()

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)

    def serve(self, start: Starter, now_s: float, free_gpus: int) -> None:
        passed_over: list[Entry] = []
        while self._waiting and len(passed_over) < _BACKFILL_DEPTH:
            entry = self._waiting.popleft()
            if not start(*entry):
                passed_over.append(entry)
        self._waiting.extendleft(reversed(passed_over))

    def finish(self, request: Request) -> None:
        pass


class FinishTimeOrder:
    """Jobs have no time limits here, so all are expected to take equally long."""

    def __init__(self, settings: FairnessSettings, gpus: int) -> None:
        self._settings, self._gpus = settings, gpus
        self._waiting: dict[str, deque[Entry]] = defaultdict(deque)
        self._wanted: Counter[str] = Counter()  # GPUs, by user
        self._held: Counter[str] = Counter()

    def add(self, entry: Entry) -> None:
        self._waiting[entry[1].user].append(entry)
        self._wanted[entry[1].user] += entry[1].gpus

    def serve(self, start: Starter, now_s: float, free_gpus: int) -> None:
        passed_over: list[Entry] = []
        while len(passed_over) < _BACKFILL_DEPTH and (contenders := self._contenders(now_s)):
            share_gpus = self._gpus / len(self._wanted + self._held)
            for user in turns(contenders, share_gpus, free_gpus, self._settings):
                number, request = self._waiting[user].popleft()
                if start(number, request):
                    self._wanted[user] -= request.gpus
                    self._held[user] += request.gpus
                else:
                    passed_over.append((number, request))
                if len(passed_over) == _BACKFILL_DEPTH:
                    break
        for entry in reversed(passed_over):
            self._waiting[entry[1].user].appendleft(entry)

    def finish(self, request: Request) -> None:
        self._held[request.user] -= request.gpus

    def _contenders(self, now_s: float) -> dict[str, Contender]:
        length_s = expected_s(None)
        return {
            user: Contender(
                widths=[request.gpus for _, request in islice(queue, LOOKAHEAD)],
                waited_s=now_s - queue[0][1].submit_s,
                longest_s=length_s,
                work_s=length_s * (self._wanted[user] + self._held[user] / 2),
                held=self._held[user],
            )
            for user, queue in self._waiting.items()
            if queue
        }
