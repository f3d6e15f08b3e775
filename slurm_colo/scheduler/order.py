"""The order in which waiting jobs get their turn."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import chain, groupby, islice, zip_longest
from operator import attrgetter, mul

from slurm_colo.config import FairnessSettings
from slurm_colo.placement.fairness import LOOKAHEAD, Contender, expected_s, turns
from slurm_colo.scheduler.pool import Seat
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.priority import Weights
from slurm_colo.slurm.records import TOP_PRIORITY, Gpu

_NOTICE_S = 60  # a job that is first ready later than this had been held, or had a dependency


class Order:
    def __init__(self, settings: FairnessSettings) -> None:
        self._settings = settings
        self._now_s: float | None = None

    def sort(
        self, ready: Sequence[Waiter], seats: Collection[Seat], snapshot: Snapshot
    ) -> list[Waiter]:
        """It also gives each job the priority that it would have, had it not been parked."""
        self._note_ages(ready, snapshot.now_s)
        weights, fair = snapshot.site.weights, self._settings.order == "finish-time-fair"
        if fair or weights.age or weights.gpu or self._settings.lease_priority:
            self._pool_gpus = max(sum(len(node.pool_gpus) for node in snapshot.nodes), 1)
        if weights.age or weights.gpu or self._settings.lease_priority:
            for waiter in ready:
                waiter.rank = waiter.job.tier, self._priority(waiter, weights), -waiter.job.array_id
        ordered = sorted(ready, key=attrgetter("rank"), reverse=True)
        if not fair or len(ordered) < 2:
            return ordered
        if ordered[0].job.tier == ordered[-1].job.tier:
            return self._by_finish_time(ordered, seats)
        tiers = groupby(ordered, key=lambda waiter: waiter.job.tier)
        return [each for _, tier in tiers for each in self._by_finish_time(list(tier), seats)]

    def is_overdue(self, waiter: Waiter) -> bool:
        """Of a job in the last `sort`: whether it has waited long enough to have room kept."""
        return self._waited_s(waiter) > self._settings.patience_s

    def _waited_s(self, waiter: Waiter) -> float:
        return max((self._now_s or 0) - (waiter.since_s or 0) - waiter.ran_s, 0)

    def _note_ages(self, ready: Sequence[Waiter], now_s: float) -> None:
        """As in Slurm, a job ages only once it may run. After a restart that time is unknown."""
        restarted, self._now_s = self._now_s is None, now_s
        for waiter in ready:
            if waiter.since_s is None:
                due_s = max(waiter.job.submit_s, waiter.request.begin)
                waiter.since_s = now_s if now_s > due_s + _NOTICE_S and not restarted else due_s

    def _priority(self, waiter: Waiter, weights: Weights) -> int:
        job, request = waiter.job, waiter.request
        gpu = weights.gpu.get("", 0) + (weights.gpu.get(request.model, 0) if request.model else 0)
        hidden = gpu * request.all_gpus / (self._pool_gpus if weights.normalized else 1)
        hidden += weights.age * min(self._waited_s(waiter) / weights.max_age_s, 1)
        if (request.options.lease_s or math.inf) <= self._settings.short_lease_s:
            hidden += self._settings.lease_priority
        # Slurm shows 1 for any sum below that, such as one that --nice has made negative.
        shown = -max(job.nice, 0) if job.priority == 1 else job.priority
        return min(max(int(shown + hidden), 1), TOP_PRIORITY - 1)

    def _by_finish_time(self, ready: Sequence[Waiter], seats: Collection[Seat]) -> list[Waiter]:
        """Each user's own jobs stay in order of priority."""
        queues: dict[int, deque[Waiter]] = defaultdict(deque)
        for waiter in ready:
            queues[waiter.uid].append(waiter)
        held: dict[int, int] = defaultdict(int)
        to_come_s: dict[int, float] = defaultdict(float)
        busy: set[Gpu] = set()
        for seat in seats:
            job, gpus = seat.tenant.job, len(seat.gpus) or 1
            held[job.uid] += gpus
            to_come_s[job.uid] += gpus * expected_s(job.time_limit_min) / 2  # on average half done
            busy.update(seat.gpus)
        contenders = {
            uid: self._contender(queue, held[uid], to_come_s[uid]) for uid, queue in queues.items()
        }
        share_gpus = self._pool_gpus / max(len(queues.keys() | held.keys()), 1)
        users = turns(contenders, share_gpus, self._pool_gpus - len(busy), self._settings)
        front = [queues[uid].popleft() for uid in islice(users, LOOKAHEAD)]
        for waiter in front:
            held[waiter.uid] += 1
        rounds = zip_longest(*(queues[uid] for uid in sorted(queues, key=held.__getitem__)))
        return [*front, *filter(None, chain.from_iterable(rounds))]

    def _contender(self, queue: deque[Waiter], held: int, to_come_s: float) -> Contender:
        lengths_s = [each.expected_s for each in queue]
        widths = [each.all_gpus for each in queue]
        return Contender(
            widths=widths[:LOOKAHEAD],
            waited_s=self._waited_s(queue[0]),
            longest_s=max(lengths_s),
            work_s=to_come_s + sum(map(mul, lengths_s, widths)),
            held=held,
        )
