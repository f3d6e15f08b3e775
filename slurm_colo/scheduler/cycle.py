"""One cycle: sort the jobs out, park again what cannot start, and give the others their turns."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse

from slurm_colo.config import Settings
from slurm_colo.scheduler import readiness
from slurm_colo.scheduler.actions import (
    Action,
    Bind,
    Expire,
    Park,
    Rebill,
    Release,
    SubmitTicket,
    Wait,
    WaitCause,
)
from slurm_colo.scheduler.allocate import Placing
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.deferral import Deferrals
from slurm_colo.scheduler.eligible import Room
from slurm_colo.scheduler.mixed import Dedicated, Mixed
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.order import Order
from slurm_colo.scheduler.pool import Pool
from slurm_colo.scheduler.quotas import Quotas
from slurm_colo.scheduler.reclaim import Leases
from slurm_colo.scheduler.refusals import RETRY_S, Refusals
from slurm_colo.scheduler.search_budget import Meter, Search
from slurm_colo.scheduler.snapshot import Demands, PoolJob, Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.scheduler.whole_gpus import WholeGpus
from slurm_colo.slurm.records import ANY_NODE, TOP_PRIORITY, Job

_ENDING_S = 600
_AFTER_SETBACK_S = 10  # the node must have let go of the job before Slurm starts it anew


class Scheduler:
    """It remembers only what makes it quicker or fairer, so a new one can take over at any time."""

    def __init__(self, settings: Settings, *, crowded: bool = False, explains: bool = True) -> None:
        """`crowded` and `explains` are as for `Fleet`."""
        self._settings = settings
        self.pool = Pool(settings, crowded=crowded, explains=explains)
        self.unfinished = False  # the last cycle left work that another could do at once
        self._backoff = Backoff()
        self._sharing = (
            Mixed(self._backoff, settings.slurm.partition) if settings.slurm.mixed else Dedicated()
        )
        self.quotas = Quotas(self._backoff)
        self._deferrals = Deferrals(self.quotas, self._backoff)
        self._refusals = Refusals(self._backoff, self.quotas, self._sharing)
        self._leases = Leases(settings.fairness, self.pool)
        self._order = Order(settings.fairness)
        self._ready: dict[PoolJob, Waiter] = {}  # in the last cycle
        self._unready: dict[str, Waiter] = {}  # by job id, until it starts
        self._on_top: list[Job] = []
        self._started: set[PoolJob] = set()
        self._booked: set[str] = set()  # job ids that have a seat, but were not seen to start
        self._last: Snapshot | None = None

    def schedule(self, snapshot: Snapshot, demands: Demands, meter: Meter) -> list[Action]:
        self._backoff.advance(snapshot.uptime_s)
        self._sharing.begin(snapshot)
        self._note_failures(snapshot)
        actions: list[Action] = []
        pending = self._update_seats(snapshot, demands, actions)
        bound = [e for e in pending if e.job.job_id in self._booked] if self._booked else []
        miscounts = self._miscounts(snapshot)
        parks = [*self._refusals.review(bound, snapshot.now_s, miscounts)]
        self.unfinished = bool(parks)
        actions += parks
        # A job that was requeued cannot start for a while, so its GPUs are free already.
        if gone := {park.job.job_id for park in parks if park.job.delayed(snapshot.now_s)}:
            bound = [each for each in bound if each.job.job_id not in gone]
            for job_id in gone:
                self.pool.unseat(job_id)
        actions += self._left_to_slurm(bound, snapshot)
        ready = self._sort_out(pending, snapshot.now_s, actions)
        self._leases.begin(ready, snapshot.now_s)
        self.quotas.begin(snapshot, self.pool.seats.values())
        if ready:
            nodes = self._nodes_of(snapshot)
            for each in bound:
                nodes.take(each.job, each.binding.node if each.binding else "")
            self._sharing.survey(self.pool, nodes, pending)
            self._deferrals.keep_turns()
            settled = snapshot.uptime_s > 2 * self._settings.watcher.report_s + 5
            others = snapshot.ordinary if settled or self._all_report(snapshot) else None
            search = Search(meter, snapshot.uptime_s, snapshot.asked)
            placing = Placing(
                settings=self._settings,
                snapshot=snapshot,
                demands=demands,
                pool=self.pool,
                nodes=nodes,
                room=Room(self.pool, nodes, self._sharing, snapshot, settled=settled),
                search=search,
                order=self._order,
                leases=self._leases,
                quotas=self.quotas,
                refusals=self._refusals,
                sharing=self._sharing,
                backoff=self._backoff,
                whole_gpus=WholeGpus(others, snapshot) if others and others.nodes else None,
                may_hand_over=not miscounts,
            )
            actions += placing.give_turns(ready)
            self._booked.update(placing.booked)
            self.unfinished |= search.unfinished
        if snapshot.ordinary:
            actions += self._deferrals.review(snapshot.ordinary.queue, snapshot.now_s)
        actions += self._overdrawn() if snapshot.books else ()
        actions += self._leases.recalls()
        actions += self._sharing.end(self._on_top)
        return actions

    @staticmethod
    def _all_report(snapshot: Snapshot) -> bool:
        return bool(snapshot.nodes) and all(n.name in snapshot.states for n in snapshot.nodes)

    def _overdrawn(self) -> Iterator[Expire]:
        for job_id, seat in self.pool.seats.items():
            running = seat.tenant.job.state == "RUNNING" and ("ends", job_id) not in self._backoff
            if running and self.quotas.is_overdrawn(seat):
                self._backoff.add(("ends", job_id), _ENDING_S)
                yield Expire(seat.tenant.job)

    def _note_failures(self, snapshot: Snapshot) -> None:
        for failure in snapshot.failures:
            if isinstance(failure.action, Bind):
                self._refusals.failed(failure.action, failure.error)
            elif isinstance(failure.action, SubmitTicket):
                self._sharing.refused(failure.action, failure.error)
            elif isinstance(failure.action, Release):
                self._backoff.add(failure.action.job.job_id, RETRY_S, failure.error)

    def _update_seats(
        self, snapshot: Snapshot, demands: Demands, actions: list[Action]
    ) -> list[PoolJob]:
        """Bring the pool up to date with the listing. Returns the jobs that have not started."""
        started, pool = self._started, self.pool
        changed = list(filterfalse(started.__contains__, snapshot.jobs))
        ended = started.difference(snapshot.jobs)
        started -= ended
        news = list(filterfalse(self._ready.__contains__, changed))
        suspects = snapshot.jobs if self._on_top else news
        self._on_top = [each.job for each in suspects if each.job.priority == TOP_PRIORITY]
        seated = {e.job.job_id: e for e in news if not e.job.parked(snapshot.now_s)}
        for job_id in self._booked.union(each.job.job_id for each in ended) - seated.keys():
            pool.unseat(job_id)
        pool.observe(snapshot.nodes, snapshot.states, demands)
        for each in seated.values():
            pool.seat(each)
            if not each.job.pending:
                started.add(each)
                if each.job.job_id in self._booked:
                    self._refusals.started(each)
                    partition = snapshot.site.partitions.get(each.job.partition)
                    if each.binding and each.binding.rebill and partition and partition.priced:
                        actions.append(Rebill(each.job))
        self._booked = {job_id for job_id, each in seated.items() if each.job.pending}
        return list(filterfalse(started.__contains__, changed)) if seated else changed

    def _miscounts(self, snapshot: Snapshot) -> bool:
        """Whether Slurm has forgotten the shards of any job that still runs."""
        before_s = snapshot.site.forgotten_before_s
        seats = (seat for seat in self.pool.seats.values() if not seat.tenant.job.pending)
        return bool(before_s) and any(seat.began_s <= before_s for seat in seats)

    @staticmethod
    def _left_to_slurm(bound: Sequence[PoolJob], snapshot: Snapshot) -> Iterator[Wait | Park]:
        for each in bound:
            job = each.job
            # Over a restart, an old Slurm would start it on a GPU whose tenants it has forgotten.
            at_risk = snapshot.site.forgotten_before_s and job.lingers(snapshot.now_s)
            if each.restored and (job.misdirected or at_risk):
                yield Park(job, f"it cannot start where it was restored ({job.reason})")
            elif each.restored:
                yield Wait(job, WaitCause.SLURM, f"it was restored to whole GPUs ({job.reason})")
            elif each.binding and each.binding.node == ANY_NODE:
                text = f"Slurm did not start it ({job.reason}), and will on whole GPUs when it can"
                yield Wait(job, WaitCause.SLURM, text)

    def _sort_out(
        self, pending: Sequence[PoolJob], now_s: float, actions: list[Action]
    ) -> list[Waiter]:
        """The parked jobs that may be given GPUs. The others' waits are added to `actions`."""
        ready, before, self._unready = self._ready, self._unready, {}
        # A job that has not changed stays ready, unless it is told to back off.
        for each in set(ready).difference(() if self._backoff else pending):
            before[each.job.job_id] = ready.pop(each)
        for each in filterfalse(ready.__contains__, pending):
            job, request = each.job, each.request
            waiter = before.get(job.job_id)
            if job.job_id in self._booked:
                if waiter:  # it keeps its age if it is parked again
                    self._unready[job.job_id] = waiter
                continue
            if each.fault or not request:
                actions.append(Wait(job, WaitCause.FAULT, each.fault or ""))
                continue
            if not waiter:
                waiter = Waiter(job, request)
            elif waiter.job is not job:
                waiter.update(job, request)
            if (last := each.binding) and last.restarts > waiter.setbacks + waiter.recalls:
                waiter.setbacks, waiter.since_s = last.setbacks, last.since_s or None
                waiter.recalls, waiter.ran_s = last.recalls, last.ran_s
                if (left_s := last.bound_s + _AFTER_SETBACK_S - now_s) > 0:
                    self._backoff.add(job.job_id, left_s, f"it was requeued: {last.why}")
            if text := readiness.obstacle(waiter, now_s):
                actions.append(Wait(job, WaitCause.NOT_READY, text))
            elif text := self._backoff.reason(job.job_id):
                actions.append(Wait(job, WaitCause.SLURM, text))
            elif job.priority == TOP_PRIORITY and each.binding:
                self.unfinished = True
                actions.append(Wait(job, WaitCause.SLURM, "its own priority is being put back"))
            else:
                ready[each] = waiter
                continue
            self._unready[job.job_id] = waiter
        return list(filter(None, map(ready.get, pending)))

    def _nodes_of(self, snapshot: Snapshot) -> Nodes:
        last, self._last = self._last, snapshot
        if not (last and last.nodes is snapshot.nodes and last.states is snapshot.states):
            self._nodes = Nodes(snapshot.nodes, snapshot.states)
        self._nodes.begin(snapshot.now_s, snapshot.reservations, snapshot.site.switches)
        return self._nodes
