"""Bound jobs that Slurm does not start, and what that says about jobs like them.

We cannot know all of Slurm's rules, so a bind is also a question. After one refusal, jobs of the
same terms try other nodes, one job at a time. After a second, one of them is handed to Slurm on
whole GPUs of any node. It costs nobody anything there, and starts the moment that Slurm allows.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from slurm_colo.scheduler.actions import Bind, Park, Wait, WaitCause
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.mixed import Dedicated
from slurm_colo.scheduler.quotas import Quotas
from slurm_colo.scheduler.snapshot import PoolJob
from slurm_colo.scheduler.waiter import Waiter, terms_of
from slurm_colo.slurm.records import ANY_NODE, Job
from slurm_colo.slurm.request import Binding

RETRY_S = 15  # with a tick at each end, a job starts within 30 s of when Slurm would allow it

_START_S = 60  # how long Slurm's scheduler may take to look at a bound job
_MEMORY_S = 600
_STRIKES = 2
_UNDECIDED = ("None", "BeginTime", "Priority")
_BEHIND_ANOTHER = ("ReqNodeNotAvail", "Nodes required")  # on 22.05, and on later releases
_SETBACK_S = 600


class Refusals:
    def __init__(self, backoff: Backoff, quotas: Quotas, sharing: Dedicated) -> None:
        self._backoff, self._quotas, self._sharing = backoff, quotas, sharing
        self._nodes: dict[str, set[str]] = defaultdict(set)  # by terms, where they were refused
        self._strikes: dict[str, int] = defaultdict(int)
        self._on_trial: dict[str, Job] = {}  # by terms, the one job that Slurm is being asked about

    def review(self, bound: Iterable[PoolJob], now_s: float, miscounts: bool) -> Iterator[Park]:
        """Of the jobs that are bound and have not started, those to park again.

        `miscounts`: Slurm has lost count of some tenants, so it must not pick a node.
        """
        for terms in [terms for terms in self._strikes if ("struck", terms) not in self._backoff]:
            self._forget(terms)
        pending = [(each.job, each.request, each.binding) for each in bound]
        blocked = {n for j, _, b in pending if b and j.reason == "Resources" for n in b.nodes}
        self._on_trial = {}
        struck: set[tuple[str, str]] = set()
        for job, request, binding in pending:
            if not (request and binding):
                continue
            terms = terms_of(job, request)
            if reason := self._needs_no_verdict(job, binding, now_s, miscounts):
                yield Park(job, reason)
            elif self._was_refused(job, binding, now_s, blocked):
                reason = f"Slurm did not start it ({job.reason})"
                if binding.node == ANY_NODE:
                    self._backoff.add(("handed", terms), 4 * RETRY_S)
                elif not self._quotas.refused(job) and (terms, binding.node) not in struck:
                    struck.add((terms, binding.node))
                    self._strike(terms, binding.node, reason)
                yield Park(job, reason)
            elif not job.held and (terms in self._strikes or binding.node == ANY_NODE):
                self._on_trial[terms] = job

    def failed(self, bind: Bind, error: str) -> None:
        """Slurm did not even take the update."""
        terms = terms_of(bind.job, bind.request)
        if bind.binding.node == ANY_NODE:
            self._backoff.add(("handed", terms), 4 * RETRY_S)
        else:
            self._strike(terms, bind.binding.node, error)

    def started(self, started: PoolJob) -> None:
        if self._strikes and started.request:
            self._forget(terms_of(started.job, started.request))

    def bound(self, waiter: Waiter) -> None:
        if waiter.terms in self._strikes:
            self._on_trial[waiter.terms] = waiter.job

    def obstacle(self, waiter: Waiter) -> Wait | None:
        if job := self._on_trial.get(waiter.terms):
            text = f"Slurm has yet to start job {job.job_id}, which asks for the same"
            reason = "" if job.reason in _UNDECIDED else f" ({job.reason})"
            return Wait(waiter.job, WaitCause.SLURM, text + reason)
        return None

    def closed_to(self, waiter: Waiter) -> dict[str, str]:
        """The nodes on which Slurm has just refused such a job, each with the reason."""
        nodes = self._nodes.get(waiter.terms, ())
        return {n: why for n in nodes if (why := self._backoff.reason((waiter.terms, n)))}

    def calls_for_slurm(self, waiter: Waiter) -> bool:
        return self._strikes.get(waiter.terms, 0) >= _STRIKES and self.may_hand_over(waiter)

    def may_hand_over(self, waiter: Waiter) -> bool:
        return ("handed", waiter.terms) not in self._backoff

    def _needs_no_verdict(
        self, job: Job, binding: Binding, now_s: float, miscounts: bool
    ) -> str | None:
        if job.delayed(now_s):  # it would keep its GPU through Slurm's delay
            if not (binding.restarts and job.eligible_s < binding.bound_s + _SETBACK_S):  # by us
                self._backoff.add(job.job_id, job.eligible_s - now_s, "it was requeued")
            return "it was requeued"
        if binding.node == ANY_NODE:
            return "slurmctld has restarted" if miscounts else None
        if (job.held and job.reason != "BadConstraints") or job.dependency:
            return "it was held"
        if job.reason == "JobArrayTaskLimit":
            return "its array is at its limit"
        return "an ordinary job took its GPU first" if self._sharing.is_taken(binding) else None

    def _was_refused(self, job: Job, binding: Binding, now_s: float, blocked: set[str]) -> bool:
        """A bound job that lacks room blocks its whole node, and a handed one the whole pool."""
        waited_s = abs(now_s - binding.bound_s)
        if waited_s <= self._sharing.verdict_s:
            return False  # at first, the reason may be that of the parked job
        if binding.node == ANY_NODE:
            return job.reason == "Resources" or (job.reason in _UNDECIDED and waited_s > _START_S)
        behind = self._sharing.has_rivals or not blocked.isdisjoint(binding.nodes)
        behind &= job.reason.startswith(_BEHIND_ANOTHER)
        return waited_s > _START_S or not (behind or job.reason in _UNDECIDED)

    def _strike(self, terms: str, nodes: str, reason: str) -> None:
        for node in nodes.split(","):
            self._nodes[terms].add(node)
            self._backoff.add((terms, node), RETRY_S, reason)
        self._strikes[terms] += 1
        self._backoff.add(("struck", terms), _MEMORY_S)

    def _forget(self, terms: str) -> None:
        self._strikes.pop(terms, None)
        self._nodes.pop(terms, None)
