"""Makes a snapshot of what Slurm and the watchers say, asking Slurm no more often than needed."""

import grp
import math
import pwd
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.scheduler.snapshot import Failure, NodeState, PoolJob, Site, Snapshot
from slurm_colo.slurm.accounting import AssocLimits, Rules
from slurm_colo.slurm.cluster import Cluster, hides_jobs
from slurm_colo.slurm.lost_shards import forgotten_before_s
from slurm_colo.slurm.priority import weights_of
from slurm_colo.slurm.records import ANY_NODE, Job, Node
from slurm_colo.slurm.release import COUNTS_SHARDS, controller_release, require_mixed
from slurm_colo.slurm.tickets import Ticket, is_ticket

_SITE_S = 60  # how old Slurm's configuration may be, and the nodes while no job may start
_BOOKS_BYTES_PER_S = 1e6  # thousands of associations are too many to list at every tick
_THROTTLE_S, _THROTTLES_A_TICK = 10, 4


class Observer:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster
        self.site = Site(hides_jobs=True)  # until Slurm has told us
        self._started_s = time.monotonic()
        self._site_s = self._nodes_s = self._books_s = -math.inf
        self._rules: Rules | None = None
        self._books: AssocLimits | None = None
        self._qoses: list[list[str]] = []
        self._nodes: list[Node] = []
        self._jobs: dict[str, PoolJob] = {}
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
        cluster, partition = self._cluster, self._settings.slurm.partition
        mixed, uptime_s = self._settings.slurm.mixed, time.monotonic() - self._started_s
        if uptime_s > self._site_s + _SITE_S or self._has_restarted():
            self._read_site()
            self._site_s = uptime_s
        now_s = time.time()
        if not partition:  # the site only observes
            return Snapshot(now_s, uptime_s, (), (), states, self.site)
        listed, before = cluster.jobs(partition), self._jobs
        self._jobs = {
            job.job_id: known
            if (known := before.get(job.job_id)) and known.job is job
            else self._read(job)
            for job in listed
            if not (mixed and is_ticket(job))
        }
        jobs = list(self._jobs.values())
        eager = [e for e in jobs if e.job.pending and e.job.priority and not e.job.dependency]
        # After the jobs, so that one that starts in between is counted twice rather than missed.
        if eager or uptime_s > self._nodes_s + _SITE_S:
            self._nodes, self._nodes_s = cluster.nodes(partition), uptime_s
        tickets = [job for job in listed if is_ticket(job)] if mixed else []
        return Snapshot(
            now_s,
            uptime_s,
            jobs,
            self._nodes,
            states,
            self.site,
            books=self._read_books(uptime_s) if eager else self._books,
            reservations=cluster.reservations() if eager else (),
            throttles=self._read_throttles(eager, uptime_s),
            tickets=[self._ticket(job) for job in tickets if job.state != "COMPLETING"],
            ordinary=cluster.ordinary_jobs(partition, self._nodes) if mixed and eager else None,
            asked=asked,
            failures=failures,
        )

    def _has_restarted(self) -> bool:
        """Asked only where it matters at once: old Slurm then miscounts as it picks or preempts."""
        if self.site.can_change_gpu:
            return False
        waiting = (each.binding for each in self._jobs.values() if each.job.pending)
        if not (self.site.preempts or any(b and b.node == ANY_NODE for b in waiting)):
            return False
        return forgotten_before_s(self._cluster.config()) != self.site.forgotten_before_s

    def _read_site(self) -> None:
        config, partition = self._cluster.config(), self._settings.slurm.partition
        release = controller_release(config)
        if self._settings.slurm.mixed:
            require_mixed(release)
        enforced = config.get("accountingstorageenforce", "").lower().split(",")
        limits, preempts = "limits" in enforced, config.get("preempttype") == "preempt/qos"
        if partition and (limits or preempts):
            with suppress(ColoError):  # only slurmdbd tells, and jobs must start while it is away
                self._qoses = self._cluster.qoses()
        self._rules = None
        if partition and limits:
            self._rules = self._cluster.rules(partition, self._qoses, safe="safe" in enforced)
        self.site = Site(
            weights_of(config),
            hides_jobs(config),
            {row[0]: row[3].split(",") for row in self._qoses if preempts and row[3]},
            release >= COUNTS_SHARDS,
            forgotten_before_s(config),
            self._cluster.switches(partition, config) if partition else (),
        )

    def _read(self, job: Job) -> PoolJob:
        read, allowed = PoolJob.of(job), self._settings.access.slo_users
        if job.holds_nodes and not job.pinned_gpus:
            with suppress(ColoError):  # it has just ended
                read.picked = self._cluster.allocation(job)[1]
        has_slo = read.request and read.request.options.slo
        if has_slo and allowed is not None and not _is_among(job, allowed):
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


def _is_among(job: Job, names: Collection[str]) -> bool:
    for name in names:
        with suppress(KeyError):
            group = grp.getgrnam(name[1:]) if name.startswith("@") else None
            if group and (job.user in group.gr_mem or pwd.getpwuid(job.uid).pw_gid == group.gr_gid):
                return True
    return job.user in names
