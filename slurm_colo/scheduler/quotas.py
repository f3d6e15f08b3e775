"""Holds --colo jobs to the site's gres/gpu limits, which in Slurm do not count shards.

A limit of N GPUs lets its owner's jobs be on N physical GPUs. Counting shards would not do: a job
that takes 1% of a GPU's memory can keep all of it busy.
"""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from slurm_colo.slurm import accounting
from slurm_colo.slurm.accounting import Books, Holder, Limit, Rules
from slurm_colo.slurm.commands import read_config
from slurm_colo.slurm.records import Gpu, Job, Node
from slurm_colo.slurm.request import Binding, Request, is_restored

_RULES_S = 60
_BOOKS_BYTES_PER_S = 1e6  # thousands of associations are too many to list at every tick
_REST_S = 30  # for a holder whom Slurm has just refused
_PROBATION_S = 120  # then its jobs are bound one at a time
_HOLDERS_LIMIT = re.compile(r"(QOS|Assoc)Grp|AssocMaxJobs|(QOS)?Max.*Per(User|Account)")
_ONE_JOB = ("MaxTRESPJ", "MaxTRESPN", "MaxTRESMinsPJ")
_SACCTMGR_NAMES = {"PJ": "PerJob", "PN": "PerNode", "PU": "PerUser", "PA": "PerAccount"}


class Bar(NamedTuple):
    """A limit that a job has reached, and the GPUs that it may take all the same."""

    reason: str
    gpus: frozenset[Gpu] = frozenset()


class _Refusal(NamedTuple):
    at_s: float
    reason: str
    running: int


def _holder(job: Job) -> Holder:
    return Holder(job.uid, job.account, job.qos)


class Limits:
    """A tick with ready jobs calls `refresh`, then `bar` for each job and `take` for each bind."""

    def __init__(self, partition: str) -> None:
        self._partition = partition
        self._rules: Rules | None = None
        self._books: Books | None = None
        self._rules_s = self._books_s = -math.inf
        self._refusals: dict[Holder, _Refusal] = {}
        self._running: Counter[Holder] = Counter()

    def refresh(self, nodes: Sequence[Node], tenants: Sequence[Job]) -> None:
        self._read()
        self._safe = bool(self._rules and self._rules.safe)
        self._nodes = {node.name: node for node in nodes}
        self._held: dict[Limit, set[Gpu]] = defaultdict(set)
        self._minutes: dict[Limit, float] = defaultdict(float)  # that Slurm has yet to count
        self._bars: dict[object, Bar | None] = {}
        self._starting: set[Holder] = set()
        self._running = Counter(_holder(job) for job in tenants if not job.pending)
        oldest_s = time.monotonic() - _PROBATION_S
        self._refusals = {k: v for k, v in self._refusals.items() if v.at_s > oldest_s}
        for job in tenants if self._books else ():
            if job.binding:
                self.take(job, job.binding)
            elif is_restored(job.comment):  # Slurm chose its GPUs, and counts only their shards
                self._count(job, [(job.job_id, gpu) for gpu in job.pinned_gpus or [0]])

    def take(self, job: Job, binding: Binding) -> None:
        self._count(job, [(binding.node, gpu) for gpu in binding.gpus])

    def refused(self, job: Job) -> None:
        """Slurm did not start a bound job. If a limit is why, its owner's others would follow."""
        if _HOLDERS_LIMIT.match(job.reason):
            holder = _holder(job)
            self._refusals[holder] = _Refusal(time.monotonic(), job.reason, self._running[holder])

    def bar(self, job: Job, request: Request) -> Bar | None:
        if not self._books:
            return None
        kind = _holder(job), request.gpus, job.time_limit_min
        if kind not in self._bars:
            bars = [self._bar(job, request, limit) for limit in self._books.limits(kind[0])]
            found = [bar for bar in (*bars, self._slurms_bar(kind[0])) if bar]
            self._bars[kind] = None
            if found:
                tightest = min(found, key=lambda bar: len(bar.gpus))
                gpus = tightest.gpus.intersection(*(bar.gpus for bar in found))
                self._bars[kind] = Bar(tightest.reason, gpus)
        return self._bars[kind]

    def _read(self) -> None:
        now_s = time.monotonic()
        if now_s > self._rules_s + _RULES_S:
            self._rules = accounting.read_rules(read_config(), self._partition, self._rules)
            self._rules_s = now_s
        if not self._rules:
            self._books = None
        elif not self._books or now_s > self._books_s + self._books.size / _BOOKS_BYTES_PER_S:
            self._books, self._books_s = accounting.read_books(self._rules), now_s

    def _count(self, job: Job, gpus: Sequence[Gpu]) -> None:
        holder = _holder(job)
        ran_min = (
            (time.time() - job.binding.bound_s) // 60 if job.binding and not job.pending else 0
        )
        left_min = max((job.time_limit_min or 0) - ran_min, 0)
        if job.pending:
            self._starting.add(holder)
        for limit in self._books.limits(holder) if self._books else ():
            counted = [gpu for gpu in gpus if self._is_of(gpu[0], limit.model)]
            self._held[limit].update(counted)
            if self._safe if limit.kind == "GrpTRESMins" else job.pending:
                self._minutes[limit] += len(counted) * left_min
        self._bars.clear()

    def _is_of(self, node: str, model: str) -> bool:
        return not model or node not in self._nodes or model in self._nodes[node].features

    def _slurms_bar(self, holder: Holder) -> Bar | None:
        if refusal := self._refusals.get(holder):
            resting = time.monotonic() < refusal.at_s + _REST_S
            if holder in self._starting or (resting and self._running[holder] >= refusal.running):
                return Bar(f"its user's jobs have reached a limit of Slurm's ({refusal.reason})")
        return None

    def _bar(self, job: Job, request: Request, limit: Limit) -> Bar | None:
        """A limit on one GPU model leaves the other models open."""
        timed = "Mins" in limit.kind
        wanted = request.gpus * ((job.time_limit_min or math.inf) if timed else 1)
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
        return Bar(_describe(limit, used, wanted), frozenset(gpus))

    def _used(self, limit: Limit) -> float:
        if limit.kind in _ONE_JOB:
            return 0
        if "Mins" not in limit.kind:
            return limit.whole + len(self._held[limit])
        return limit.whole + limit.shared + self._minutes[limit]


def _describe(limit: Limit, used: float, wanted: float) -> str:
    kind = limit.kind[:-2] + _SACCTMGR_NAMES.get(limit.kind[-2:], limit.kind[-2:])
    setting = f"{kind} gres/gpu{':' * bool(limit.model)}{limit.model}={limit.most:g}"
    unit = "GPU-minutes" if "Mins" in limit.kind else "GPUs"
    if wanted <= limit.most:
        return f"{limit.owner} has used {used:.0f} of {limit.most:g} {unit} ({setting})"
    step = "lower its --time" if "Mins" in limit.kind else "cancel it and ask for fewer"
    return f"it asks for more {unit} than {limit.owner} may have ({setting}); {step}"
