"""Holds --colo jobs to the site's gres/gpu limits, which in Slurm do not count shards.

A limit of N GPUs lets its owner's jobs be on N physical GPUs. Counting shards would not do: a job
that takes 1% of a GPU's memory can keep all of it busy.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.pool import Seat
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.slurm.accounting import AssocLimits, Holder, Limit
from slurm_colo.slurm.records import Gpu, Job
from slurm_colo.slurm.request import Request

_REST_S = 15  # for a holder whom Slurm has just refused
_PROBATION_S = 120  # then its jobs are bound one at a time
_HOLDERS_LIMIT = re.compile(r"(QOS|Assoc)Grp|AssocMaxJobs|(QOS)?Max.*Per(User|Account)")
_ONE_JOB = ("MaxTRESPJ", "MaxTRESPN", "MaxTRESMinsPJ")
_SACCTMGR_NAMES = {"PJ": "PerJob", "PN": "PerNode", "PU": "PerUser", "PA": "PerAccount"}


class ReachedLimit(NamedTuple):
    """A limit that a job has reached, and the GPUs that it may take all the same."""

    reason: str
    gpus: frozenset[Gpu] = frozenset()


class Quotas:
    """A cycle calls `begin`, then `bar` for each job and `count` for each bind."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._books: AssocLimits | None = None
        self._running: Counter[Holder] = Counter()
        self._promised: Counter[Limit] = Counter()
        self._refused_with: dict[Holder, int] = {}  # how many of its jobs ran then

    def begin(self, snapshot: Snapshot, seats: Iterable[Seat]) -> None:
        self._books, self._now_s = snapshot.books, snapshot.now_s
        if not self._books:
            return
        self._safe = self._books.rules.safe
        self._nodes = {node.name: node for node in snapshot.nodes}
        self._held: dict[Limit, set[Gpu]] = defaultdict(set)
        self._minutes: dict[Limit, float] = defaultdict(float)  # that Slurm has yet to count
        self._bars: dict[object, ReachedLimit | None] = {}
        self._starting: set[Holder] = set()
        self._running.clear()
        self._promised.clear()
        self._refused_with = {h: n for h, n in self._refused_with.items() if h in self._backoff}
        for seat in seats:
            self.count(seat)

    def count(self, seat: Seat) -> None:
        if not self._books:
            return
        job, binding = seat.tenant.job, seat.tenant.binding
        if not job.pending:
            self._running[Holder.of(job)] += 1
        if binding or seat.tenant.restored:  # Slurm counts only their shards
            unknown = [(job.job_id, number) for number in job.pinned_gpus or [0]]
            ran_min = (self._now_s - binding.bound_s) // 60 if binding and not job.pending else 0
            self._count(self._books, job, seat.gpus or unknown, ran_min)

    def refused(self, job: Job) -> bool:
        """Slurm did not start a bound job. If a limit is why, its owner's others would follow."""
        if not (self._books and _HOLDERS_LIMIT.match(job.reason)):
            return False
        holder = Holder.of(job)
        self._refused_with[holder] = self._running[holder]
        self._backoff.add(holder, _PROBATION_S, job.reason)
        self._backoff.add(("resting", holder), _REST_S)
        return True

    def bar(self, job: Job, request: Request) -> ReachedLimit | None:
        if not self._books:
            return None
        kind = Holder.of(job), request.gpus, request.node_count, job.time_limit_min
        if kind not in self._bars:
            # Slurm will run it in whichever of its partitions lets it.
            bars = {name: self._bar_in(self._books, job, request, name) for name in job.partitions}
            self._bars[kind] = None
            if first := next(filter(None, bars.values()), None):
                gpus = (
                    (node.name, gpu)
                    for name, bar in bars.items()
                    for node in self._nodes.values()
                    if name in node.partitions
                    for gpu in node.pool_gpus
                    if not bar or (node.name, gpu) in bar.gpus
                )
                self._bars[kind] = ReachedLimit(first.reason, frozenset(gpus))
        return self._bars[kind]

    def room_for(self, job: Job, gpus: int) -> tuple[int | None, str]:
        """How many ordinary jobs like this may start, and why. None if Slurm's count is whole."""
        if not self._books:
            return None, ""
        each = (Holder.of(job)._replace(partition=name) for name in job.partitions)
        rooms = [
            (int(max(limit.most - self._used(limit), 0) // gpus), limit)
            for holder in each
            for limit in self._books.limits(holder)
            if self._is_shared(limit) and self._may_be_of(job, limit.model)
        ]
        if not rooms:
            return None, ""
        room, limit = min(rooms, key=lambda found: found[0])
        return room, f"counting shared GPUs, it has reached its limit ({limit.kind})"

    def promise(self, job: Job, gpus: int) -> None:
        """Count an ordinary job that may start at any moment."""
        for limit in self._books.limits(Holder.of(job)) if self._books and gpus else ():
            self._promised[limit] += gpus
            self._bars.clear()

    def forget_promises(self) -> None:
        self._promised.clear()

    def shared_limits(self) -> list[Limit]:
        return [limit for limit in self._held if self._is_shared(limit)] if self._books else []

    def is_overdrawn(self, seat: Seat) -> bool:
        """Whether Slurm would end the job for its GPU-minutes, if it had whole GPUs."""
        limits = self._books.limits(Holder.of(seat.tenant.job)) if self._books else ()
        return any(
            limit.kind == "GrpTRESMins"
            and not self._safe
            and limit.whole + limit.shared >= limit.most
            and any(self._is_of(node, limit.model) for node, _ in seat.gpus)
            for limit in limits
        )

    def _is_shared(self, limit: Limit) -> bool:
        return limit.counts_gpus and limit.most < math.inf and bool(self._held.get(limit))

    @staticmethod
    def _may_be_of(job: Job, model: str) -> bool:
        named = re.search(r"gpu:(?!\d+(?:,|$))([^:,]+)", job.gres)
        return not (model and named) or named[1] == model

    def _bar_in(
        self, books: AssocLimits, job: Job, request: Request, partition: str
    ) -> ReachedLimit | None:
        limits = books.limits(Holder.of(job)._replace(partition=partition))
        bars = [self._bar(job, request, limit) for limit in limits]
        if not (found := [bar for bar in (*bars, self._slurms_bar(Holder.of(job))) if bar]):
            return None
        tightest = min(found, key=lambda bar: len(bar.gpus))
        return ReachedLimit(tightest.reason, tightest.gpus.intersection(*(b.gpus for b in found)))

    def _count(self, books: AssocLimits, job: Job, gpus: Sequence[Gpu], ran_min: float) -> None:
        holder, left_min = Holder.of(job), max((job.time_limit_min or 0) - ran_min, 0)
        if job.pending:
            self._starting.add(holder)
        for limit in books.limits(holder):
            counted = [gpu for gpu in gpus if self._is_of(gpu[0], limit.model)]
            self._held[limit].update(counted)
            if self._safe if limit.kind == "GrpTRESMins" else job.pending:
                self._minutes[limit] += len(counted) * left_min
        self._bars.clear()

    def _is_of(self, node: str, model: str) -> bool:
        return not model or node not in self._nodes or model in self._nodes[node].features

    def _slurms_bar(self, holder: Holder) -> ReachedLimit | None:
        if reason := self._backoff.reason(holder):
            resting = ("resting", holder) in self._backoff
            full = resting and self._running[holder] >= self._refused_with[holder]
            if full or holder in self._starting:
                return ReachedLimit(f"its user's jobs have reached a limit of Slurm's ({reason})")
        return None

    def _bar(self, job: Job, request: Request, limit: Limit) -> ReachedLimit | None:
        """A limit on one GPU model leaves the other models open."""
        timed = "Mins" in limit.kind
        gpus_wanted = request.gpus if limit.kind == "MaxTRESPN" else request.all_gpus
        wanted = gpus_wanted * ((job.time_limit_min or math.inf) if timed else 1)
        if limit.kind == "GrpTRESMins" and not self._safe:
            wanted = 1
        used = self._used(limit)
        if used + wanted <= limit.most:
            return None
        gpus = {
            (node.name, gpu)
            for node in (self._nodes.values() if limit.model else ())
            if limit.model not in node.features
            for gpu in node.pool_gpus
        }
        if not timed and limit.kind not in _ONE_JOB and used <= limit.most:
            gpus |= self._held[limit]
        return ReachedLimit(_describe(limit, used, wanted), frozenset(gpus))

    def _used(self, limit: Limit) -> float:
        if limit.kind in _ONE_JOB:
            return 0
        if "Mins" not in limit.kind:
            return limit.whole + len(self._held[limit]) + self._promised[limit]
        return limit.whole + limit.shared + self._minutes[limit]


def _describe(limit: Limit, used: float, wanted: float) -> str:
    kind = limit.kind[:-2] + _SACCTMGR_NAMES.get(limit.kind[-2:], limit.kind[-2:])
    setting = f"{kind} gres/gpu{':' * bool(limit.model)}{limit.model}={limit.most:g}"
    unit = "GPU-minutes" if "Mins" in limit.kind else "GPUs"
    if wanted <= limit.most:
        return f"{limit.owner} has used {used:.0f} of {limit.most:g} {unit} ({setting})"
    step = "lower its --time" if "Mins" in limit.kind else "cancel it and ask for fewer"
    return f"it asks for more {unit} than {limit.owner} may have ({setting}); {step}"
