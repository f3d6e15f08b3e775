"""The order in which waiting jobs get their turn."""

import copy
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from slurm_colo.config import Settings
from slurm_colo.placement.fairness import LOOKAHEAD, Contender, expected_s, turns
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import read_config
from slurm_colo.slurm.priority import Weights, weights_of
from slurm_colo.slurm.records import TOP_PRIORITY, Job
from slurm_colo.slurm.request import Request

Ready = tuple[Job, Request]

_SITE_S = 60  # how old the weights and the pool's size may be
_NOTICE_S = 60  # a job that is first ready later than this had been held, or had a dependency
_MEMORY_S = 1800  # for a job that is out of sight, as while Slurm fails to start it


class Order:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster
        self._weights, self._pool_gpus = Weights(), 1
        self._site_s = self._now_s = -math.inf
        self._since_s: dict[str, float] = {}  # by job id, when it became ready
        self._seen_s: dict[str, float] = {}

    def sort(self, ready: Sequence[Ready], tenants: Sequence[Job], now_s: float) -> list[Ready]:
        """Each job comes back with the priority that it would have, had it not been parked."""
        if abs(now_s - self._site_s) > _SITE_S:
            self._read_site(now_s)
        self._note_ages(ready, now_s)
        restored = [(self._restored(job, request), request) for job, request in ready]
        restored.sort(key=lambda entry: (-entry[0].priority, entry[0].array_id))
        if self._settings.fairness.order == "finish-time-fair":
            return self._by_finish_time(restored, tenants)
        return restored

    def is_overdue(self, job: Job) -> bool:
        """Of a job in the last `sort`: whether it has waited long enough to have room kept."""
        return self._waited_s(job) > self._settings.fairness.patience_s

    def _waited_s(self, job: Job) -> float:
        return max(self._now_s - self._since_s[job.job_id], 0)

    def _read_site(self, now_s: float) -> None:
        nodes = self._cluster.nodes(self._settings.slurm.partition)
        self._pool_gpus = max(sum(len(node.pool_gpus) for node in nodes), 1)
        self._weights, self._site_s = weights_of(read_config()), now_s
        self._seen_s = {k: v for k, v in self._seen_s.items() if v > now_s - _MEMORY_S}
        self._since_s = {job_id: self._since_s[job_id] for job_id in self._seen_s}

    def _note_ages(self, ready: Sequence[Ready], now_s: float) -> None:
        """As in Slurm, a job ages only once it may run. After a restart that time is unknown."""
        restarted, self._now_s = self._now_s == -math.inf, now_s
        for job, request in ready:
            self._seen_s[job.job_id] = now_s
            if job.job_id not in self._since_s:
                due_s = max(job.submit_s, request.begin)
                late = now_s > due_s + _NOTICE_S and not restarted
                self._since_s[job.job_id] = now_s if late else due_s

    def _restored(self, job: Job, request: Request) -> Job:
        weights = self._weights
        gpu = weights.gpu.get("", 0) + (weights.gpu.get(request.model, 0) if request.model else 0)
        hidden = gpu * request.gpus / (self._pool_gpus if weights.normalized else 1)
        hidden += weights.age * min(self._waited_s(job) / weights.max_age_s, 1)
        if not hidden:
            return job
        # Slurm shows 1 for any sum below that, such as one that --nice has made negative.
        shown = -max(job.nice, 0) if job.priority == 1 else job.priority
        job = copy.copy(job)  # dataclasses.replace takes twice as long
        vars(job)["priority"] = min(max(int(shown + hidden), 1), TOP_PRIORITY - 1)
        return job

    def _by_finish_time(self, ready: Sequence[Ready], tenants: Sequence[Job]) -> list[Ready]:
        """Each user's own jobs stay in order of priority."""
        queues: dict[int, deque[Ready]] = defaultdict(deque)
        for entry in ready:
            queues[entry[0].uid].append(entry)
        held: Counter[int] = Counter()
        to_come_s: dict[int, float] = defaultdict(float)
        busy = set()
        for job in tenants:
            binding = job.binding
            gpus = len(binding.gpus) if binding else 1
            held[job.uid] += gpus
            to_come_s[job.uid] += gpus * expected_s(job.time_limit_min) / 2  # on average half done
            busy.update([(binding.node, gpu) for gpu in binding.gpus] if binding else [])
        contenders = {
            uid: self._contender(queue, held[uid], to_come_s[uid]) for uid, queue in queues.items()
        }
        share_gpus = self._pool_gpus / max(len(queues.keys() | held.keys()), 1)
        users = turns(contenders, share_gpus, self._pool_gpus - len(busy), self._settings.fairness)
        front = [queues[uid].popleft() for uid in islice(users, LOOKAHEAD)]
        held.update(job.uid for job, _ in front)
        rounds = zip_longest(*(queues[uid] for uid in sorted(queues, key=held.__getitem__)))
        return [*front, *filter(None, chain.from_iterable(rounds))]

    def _contender(self, queue: deque[Ready], held: int, to_come_s: float) -> Contender:
        lengths = [(expected_s(job.time_limit_min), request.gpus) for job, request in queue]
        return Contender(
            widths=[gpus for _, gpus in lengths[:LOOKAHEAD]],
            waited_s=self._waited_s(queue[0][0]),
            longest_s=max(lengths)[0],
            work_s=to_come_s + sum(length_s * gpus for length_s, gpus in lengths),
            held=held,
        )
