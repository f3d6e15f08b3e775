"""Makes a snapshot of what Slurm and the watchers say, asking Slurm no more often than needed."""

import grp
import math
import pwd
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.dispatcher.arguments import Arguments
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import Stops
from slurm_colo.scheduler.snapshot import Failure, NodeState, PoolJob, Site, Snapshot
from slurm_colo.slurm.accounting import AssocLimits, Rules, rules_of
from slurm_colo.slurm.cluster import Cluster, bills, hides_jobs
from slurm_colo.slurm.lost_shards import forgotten_before_s
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs
from slurm_colo.slurm.policy import Preemption, Qos
from slurm_colo.slurm.priority import weights_of
from slurm_colo.slurm.records import ANY_NODE, Job, Node
from slurm_colo.slurm.release import COUNTS_SHARDS, controller_release, require_mixed
from slurm_colo.slurm.request import has_reason, with_consent
from slurm_colo.slurm.tickets import Ticket, is_ticket

_SITE_S = 60  # how old Slurm's configuration may be
_THOROUGH_S = 15  # how often every partition and node is looked at, even if no job of ours waits
_SWEEP_S = 600
_BOOKS_BYTES_PER_S = 1e6  # thousands of associations are too many to list at every tick
_THROTTLE_S, _THROTTLES_A_TICK = 10, 4


class Observer:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster
        self.site = Site(hides_jobs=True, private=["jobs", "nodes"])  # until Slurm has told us
        self.stops = Stops()
        self._arguments = Arguments(Path(settings.history.path).parent)
        self._same_policy = self._any_deferred = False
        self._started_s = time.monotonic()
        self._site_s = self._thorough_s = self._books_s = self._swept_s = -math.inf
        self._rules: Rules | None = None
        self._books: AssocLimits | None = None
        self._qoses: list[Qos] = []
        self._nodes: list[Node] = []
        self._jobs: dict[str, tuple[Job, PoolJob]] = {}  # by job id: as listed, and as read
        self._throttles: dict[int, tuple[float, int]] = {}  # by array id: when it was read, and it

    def observe(
        self,
        states: Mapping[str, NodeState],
        asked: Collection[int] = (),
        failures: Sequence[Failure] = (),
    ) -> Snapshot:
        """Raises ColoError if Slurm is away. It may come back with another configuration."""
        try:
            return self._observe(states, asked, failures)
        except ColoError:
            self._site_s = -math.inf
            raise

    def _observe(
        self, states: Mapping[str, NodeState], asked: Collection[int], failures: Sequence[Failure]
    ) -> Snapshot:
        cluster, uptime_s = self._cluster, time.monotonic() - self._started_s
        if uptime_s > self._site_s + _SITE_S or self._has_restarted():
            self._read_site()
            self._site_s = uptime_s
        now_s = time.time()
        if not self._settings.slurm.partition:  # the site only observes
            return Snapshot(now_s, uptime_s, (), (), states, self.site)
        if thorough := uptime_s > self._thorough_s + _THOROUGH_S:
            self._thorough_s = uptime_s
        tickets = self._read_jobs(everywhere=thorough or bool(asked))
        jobs = [each for _, each in self._jobs.values()]
        if uptime_s > self._swept_s + _SWEEP_S:
            self._arguments.sweep(each.request for each in jobs)
            self._swept_s = uptime_s
        eager = [e for e in jobs if e.job.pending and e.job.priority and not e.job.dependency]
        # Ordinary jobs may be waiting for us to count their owners' shared GPUs.
        counts = self._rules is not None and bool(jobs or self._any_deferred)
        ordinary = None
        if eager or counts or thorough:
            # The nodes come last, so that a job that starts meanwhile is counted twice, not missed.
            queue = [e._replace(job=self._ranked(e.job)) for e in cluster.ordinary_queue()]
            nodes = cluster.gpu_nodes()
            if (shared := [node for node in nodes if node.pool_gpus]) != self._nodes:
                self._nodes = shared
            ordinary = OrdinaryJobs.of(queue, nodes)
            self._any_deferred = any(has_reason(each.job.comment) for each in queue)
        return Snapshot(
            now_s,
            uptime_s,
            jobs,
            self._nodes,
            states,
            self.site,
            books=self._read_books(uptime_s) if ordinary else self._books,
            reservations=cluster.reservations() if eager else (),
            throttles=self._read_throttles(eager, uptime_s),
            tickets=[self._ticket(job) for job in tickets if job.state != "COMPLETING"],
            ordinary=ordinary,
            asked=asked,
            failures=failures,
            stops=self.stops,
        )

    def _read_jobs(self, *, everywhere: bool) -> list[Job]:
        """Returns the tickets. Mostly it spares Slurm the partitions that do not share."""
        before = self._jobs
        partitions = {name for node in self._nodes for name in node.partitions}
        partitions.update(*(text.split(",") for text in {e.partition for e, _ in before.values()}))
        listed = self._cluster.jobs(() if everywhere else partitions)
        if any(
            e not in self.site.partitions
            for text in {j.partition for j in listed}
            for e in text.split(",")
        ):
            self._read_site()
        self._jobs = {
            job.job_id: known
            if (known := before.get(job.job_id)) and known[0] is job and self._same_policy
            else (job, self._read(job))
            for job in listed
            if not is_ticket(job)
        }
        self._same_policy = True
        return [job for job in listed if is_ticket(job)]

    def _has_restarted(self) -> bool:
        """Asked only where it matters at once: old Slurm then miscounts as it picks or preempts."""
        if self.site.can_change_gpu:
            return False
        waiting = (each.binding for _, each in self._jobs.values() if each.job.pending)
        if not (self.site.preemption or any(b and b.node == ANY_NODE for b in waiting)):
            return False
        return forgotten_before_s(self._cluster.config()) != self.site.forgotten_before_s

    def _read_site(self) -> None:
        cluster, shares = self._cluster, bool(self._settings.slurm.partition)
        config, before = cluster.config(), self.site
        release = controller_release(config)
        if self._settings.slurm.mixed:
            require_mixed(release)
        accounted = "slurmdbd" in config.get("accountingstoragetype", "")
        if shares and accounted:
            with suppress(ColoError):  # only slurmdbd tells, and jobs must start while it is away
                self._qoses = cluster.qoses()
        partitions = cluster.partitions() if shares else {}
        self._rules = rules_of(config, partitions, self._qoses) if shares else None
        self.site = Site(
            weights_of(config),
            hides_jobs(config),
            Preemption.of(config, partitions, self._qoses),
            release >= COUNTS_SHARDS,
            forgotten_before_s(config),
            cluster.switches(config) if shares else (),
            partitions,
            bills(config),
            config.get("privatedata", "").lower().split(","),
            cluster.operators() if accounted else (),
        )
        self._same_policy &= (before.partitions, before.preemption) == (
            partitions,
            self.site.preemption,
        )

    def _ranked(self, job: Job) -> Job:
        known = self.site.partitions
        return replace(
            job, tier=max((known[e].tier for e in job.partitions if e in known), default=0)
        )

    def _read(self, job: Job) -> PoolJob:
        read, allowed = PoolJob.of(job := self._ranked(job)), self._settings.access.slo_users
        if request := read.request:
            # The bind stores this consent. A job that did not ask to share has given none to us.
            unbound = job.parked(time.time()) and not (request.consent or request.by_default)
            if unbound and job.requeue and self.site.preemption.requeues(job):
                read = PoolJob.of(replace(job, comment=with_consent(job.comment)))
            read.request = read.request and self._arguments.fill_in(read.request)
        if job.holds_nodes and not job.pinned_gpus:
            with suppress(ColoError):  # it has just ended
                read.picked = self._cluster.allocation(job)[1]
        has_slo = read.request and read.request.options.slo
        if has_slo and allowed is not None and not is_among(job.uid, allowed):
            read.fault = (
                "this site does not let its user set an SLO; resubmit it without --colo-slo"
            )
        return read

    def _read_books(self, uptime_s: float) -> AssocLimits | None:
        if not self._rules:
            self._books = None
        elif not self._books or uptime_s > self._books_s + self._books.size / _BOOKS_BYTES_PER_S:
            self._books, self._books_s = self._cluster.books(self._rules), uptime_s
        return self._books

    def _read_throttles(self, eager: Sequence[PoolJob], uptime_s: float) -> dict[int, int]:
        """`scontrol update` can change an array's limit, and only `scontrol show` tells it."""
        tasks, known = {}, self._throttles
        for each in eager:
            job = each.job
            limited = (each.request and each.request.throttle) or job.array_id in known
            if limited or job.reason == "JobArrayTaskLimit":
                tasks[job.array_id] = job
        read_s = {key: known[key][0] if key in known else -math.inf for key in tasks}
        for array_id in sorted(tasks, key=read_s.__getitem__)[:_THROTTLES_A_TICK]:
            if uptime_s > read_s[array_id] + _THROTTLE_S:
                with suppress(ColoError):  # it has just ended
                    known[array_id] = uptime_s, self._cluster.throttle(tasks[array_id])
        self._throttles = {key: known[key] for key in tasks if key in known}
        return {key: throttle for key, (_, throttle) in self._throttles.items()}

    def _ticket(self, job: Job) -> Ticket:
        return Ticket(job, () if job.pending else tuple(self._cluster.allocation(job)[1]))


def is_among(uid: int, names: Collection[str]) -> bool:
    """`names`: of users and @groups."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return False
    for name in names:
        with suppress(KeyError):
            group = grp.getgrnam(name[1:]) if name.startswith("@") else None
            if group and (user.pw_name in group.gr_mem or user.pw_gid == group.gr_gid):
                return True
    return user.pw_name in names
