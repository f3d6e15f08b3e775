"""Gives each ready job its turn: a bind, or a wait with its cause."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from slurm_colo.config import Settings
from slurm_colo.placement import Action
from slurm_colo.placement.arrays import Mask
from slurm_colo.scheduler import explain
from slurm_colo.scheduler.actions import Bind, Release, Wait, WaitCause
from slurm_colo.scheduler.backoff import Backoff
from slurm_colo.scheduler.choice import Choice, choose
from slurm_colo.scheduler.eligible import Room
from slurm_colo.scheduler.mixed import Dedicated
from slurm_colo.scheduler.needs import WHOLE_GPU
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.order import Order
from slurm_colo.scheduler.pool import Pool, Seat
from slurm_colo.scheduler.quotas import Quotas, ReachedLimit
from slurm_colo.scheduler.reclaim import Leases
from slurm_colo.scheduler.refusals import RETRY_S, Refusals
from slurm_colo.scheduler.search_budget import Search
from slurm_colo.scheduler.snapshot import Demands, DemandUnknownError, PoolJob, Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.scheduler.whole_gpus import WholeGpus, may_release
from slurm_colo.slurm.records import ANY_NODE, SHARDS_PER_GPU, Gpu
from slurm_colo.slurm.request import Binding


@dataclass(kw_only=True)
class Placing:
    """One cycle's. Room only shrinks during it, so what fails for a job fails for its like."""

    settings: Settings
    snapshot: Snapshot
    demands: Demands
    pool: Pool
    nodes: Nodes
    room: Room
    search: Search
    order: Order
    leases: Leases
    quotas: Quotas
    refusals: Refusals
    sharing: Dedicated
    backoff: Backoff
    whole_gpus: WholeGpus | None
    may_hand_over: bool
    booked: list[str] = field(default_factory=list)
    _alike: dict[object, Wait] = field(default_factory=dict)
    _no_opening: set[object] = field(default_factory=set)
    _tasks: Counter[int] | None = None  # by array id, those that have GPUs or a ticket

    def give_turns(self, ready: Sequence[Waiter]) -> Iterator[Bind | Release | Wait]:
        sharing = self.sharing
        ordered = self.order.sort(ready, self.pool.seats.values(), self.snapshot)
        if self.snapshot.tickets:
            ordered.sort(key=lambda waiter: not sharing.has_won(waiter))
        if claims := self.leases.claims:
            ordered.sort(key=lambda waiter: waiter.job.job_id not in claims)
        # Nothing below could come of a job that is passed over, unless one of these is in play.
        plain = not (self.snapshot.tickets or claims or self.leases.may_claim)
        passed: set[object] = set()  # by GPUs and time limit, without a look
        for waiter in ordered:
            if plain and (last := waiter.refusal) and (shape := waiter.refused_as):
                if shape in passed:
                    yield last
                    continue
                if self._passes_over(waiter):
                    if self.search.is_over and not (self.whole_gpus or self.room.may_keep):
                        passed.add(shape)
                    yield last
                    continue
            result = self._obstacle(waiter) or self._try(waiter)
            if not isinstance(result, Wait):
                yield result
            elif result.cause is WaitCause.NO_ROOM and (release := self._release(waiter)):
                self._count_task(waiter)
                yield release
            elif sharing.has_won(waiter):  # in vain, and another ticket would idle another GPU
                self.backoff.add(waiter.job.job_id, RETRY_S, result.text)
                yield result
            elif result.cause is WaitCause.NO_ROOM:
                yield self._make_room(waiter, self._recall(waiter, result))
            else:
                yield result

    def _release(self, waiter: Waiter) -> Release | None:
        job, request, sharing = waiter.job, waiter.request, self.sharing
        if self.whole_gpus and (why := self.whole_gpus.take(waiter)):
            return Release(job, request, why, sharing.closed_nodes)
        unalike = request.node_count > 1 and sharing.has_won(waiter)
        if (unalike or sharing.needs_slurm(waiter)) and may_release(
            job, request, can_change_gpu=True
        ):
            why = "its nodes have other GPUs free" if unalike else "Slurm may preempt others for it"
            return Release(job, request, why, on_mixed=True, first=unalike)
        return None

    def _passes_over(self, waiter: Waiter) -> bool:
        """Most of a long queue is not tried in a cycle, and keeps the answer that it had."""
        room = self.room
        return not (
            self.search.allows(waiter)
            or room.may_have_opening(waiter)
            or self.sharing.has_tickets_left
            or (self.whole_gpus and waiter.terms not in self.whole_gpus.hopeless)
            or (room.may_keep and self.order.is_overdue(waiter))
        )

    def _obstacle(self, waiter: Waiter) -> Wait | None:
        job = waiter.job
        if throttle := self.snapshot.throttles.get(job.array_id, waiter.request.throttle):
            if self._tasks is None:
                self._tasks = Counter(s.tenant.job.array_id for s in self.pool.seats.values())
            if self._tasks[job.array_id] >= throttle:
                return Wait(job, WaitCause.NOT_READY, f"its array runs {throttle} at a time")
        return self.refusals.obstacle(waiter)

    def _recall(self, waiter: Waiter, wait: Wait) -> Wait:
        claim = self.leases.claims.get(waiter.job.job_id)
        if not claim and self.leases.may_claim:
            # On mixed nodes its ticket must be the first in line for the GPUs that are given up.
            slots = [
                slot
                for slot in self.room.slots_for(waiter, self.refusals.closed_to(waiter))
                if self.sharing.leads(waiter, (gpu := self.pool.gpus[slot]).node)
                and gpu.index not in self.sharing.held_whole(gpu.node)
            ]
            claim = self.leases.claim(waiter, slots, self.nodes, self._fits_elsewhere)
        if not claim:
            return wait
        self.room.claim(claim.gpus)
        return wait._replace(text="jobs whose lease has run out are making room for it")

    def _fits_elsewhere(self, seat: Seat) -> bool:
        """Whether a running job would join other jobs, even while another GPU is empty."""
        job, request, binding = seat.tenant.job, seat.tenant.request, seat.tenant.binding
        assert request and binding
        again = Waiter(job, request, setbacks=binding.setbacks)
        if not (eligible := self.room.open_to(again, ()) & ~self.pool.among(seat.gpus)).any():
            return False
        try:
            decision = choose(self.pool, again, self.demands, eligible, ()).decisions[0]
        except DemandUnknownError:
            return False
        return decision.action is Action.JOIN

    def _make_room(self, waiter: Waiter, wait: Wait) -> Wait:
        claimed = self.leases.claims and waiter.job.job_id in self.leases.claims
        if self.room.may_keep and not claimed and self.order.is_overdue(waiter):
            self.room.keep_for(waiter, self.refusals.closed_to(waiter))
        if self.sharing.has_tickets_left and (
            note := self.sharing.queue(waiter, self.room.nodes_for(waiter))
        ):
            self._count_task(waiter)
            return wait._replace(text=f"{wait.text}; {note}")
        return wait

    def _try(self, waiter: Waiter) -> Bind | Wait:
        job, request = waiter.job, waiter.request
        bar = self.quotas.bar(job, request)
        if bar and not bar.gpus:
            return Wait(job, WaitCause.LIMIT, bar.reason)
        won = self.sharing.has_won(waiter)
        won |= job.job_id in self.leases.claims
        if not (won or self.search.allows(waiter) or self._has_opening(waiter, bar)):
            if (last := waiter.refusal) and last.job is job:
                return last
            return (
                last._replace(job=job)
                if last
                else Wait(job, WaitCause.NO_ROOM, "others come first")
            )
        # Jobs at a limit count as alike, or many of them would use up the search.
        program = bar or self.demands.kind(job)
        consent = request.consent, request.by_default
        kind = program, request.options, waiter.terms, job.gres, waiter.setbacks, consent
        if not won and (refusal := self._alike.get(kind)):
            self.search.note(waiter, refusal := Wait(job, refusal.cause, refusal.text))
            return refusal
        self.search.begin()
        result = self._place(waiter, bar)
        if isinstance(result, Wait):
            self._alike[kind] = result
            self.search.refuse(waiter, result)
        return result

    def _has_opening(self, waiter: Waiter, bar: ReachedLimit | None) -> bool:
        """Whether Slurm alone would start it now. Such a job is tried, however deep it lies."""
        if not self.room.may_have_opening(waiter):
            return False
        kind = waiter.terms, waiter.request.options.mem_mib, waiter.job.gres
        if kind in self._no_opening:
            return False
        refused, among = self.refusals.closed_to(waiter), self._among(waiter, bar)
        eligible = self._narrow(self.room.open_to(waiter, refused), among)
        if self.room.has_empty(waiter, eligible) or self.room.unmanaged_gpus(
            waiter, refused, among
        ):
            return True
        self._no_opening.add(kind)
        return False

    def _place(self, waiter: Waiter, bar: ReachedLimit | None) -> Bind | Wait:
        job, refused = waiter.job, self.refusals.closed_to(waiter)
        hands_over = self.may_hand_over and not bar and self.refusals.calls_for_slurm(waiter)
        if hands_over and (numbers := self.room.numbers_for_slurm(waiter)):
            why = "Slurm twice did not start it where we put it"
            return self._bind_whole(waiter, ANY_NODE, numbers, why)
        among, cause = self._among(waiter, bar), WaitCause.LIMIT if bar else WaitCause.NO_ROOM
        if not np.count_nonzero(eligible := self.room.open_to(waiter, refused)):
            text = self.nodes.obstacles(waiter, refused) if self.pool.fleet.explains else ""
        elif not np.count_nonzero(eligible := self._narrow(eligible, among)):
            text = "the GPUs are taken, or others come first"
        else:
            try:
                switches = [(s.level, self.nodes.below(s)) for s in self.nodes.switches(waiter)]
                choice = choose(self.pool, waiter, self.demands, eligible, switches)
            except DemandUnknownError as error:
                return Wait(job, WaitCause.FAULT, str(error))
            if choice.gpus:
                return self._bind_chosen(waiter, choice)
            text = "; ".join([choice.decisions[0].reason, *dict.fromkeys(refused.values())])
        if job.gres and not self.snapshot.site.can_change_gpu and (kept := job.pinned_gpus):
            text += f"; Slurm 22.05 lets it have only GPU {', '.join(map(str, sorted(kept)))} again"
        if unmanaged_gpus := self.room.unmanaged_gpus(waiter, refused, among):
            return self._bind_whole(waiter, *unmanaged_gpus)
        # Only a request that names no GPU can have other numbers on each node.
        request, unnamed = waiter.request, self.snapshot.site.can_change_gpu and self.may_hand_over
        if request.node_count > request.gpus == 1 and unnamed and not bar:
            untried = self.refusals.may_hand_over(waiter)
            if untried and self.room.has_empty(waiter, eligible):
                return self._bind_whole(waiter, ANY_NODE, [0], "its nodes have other GPUs empty")
        return Wait(job, cause, bar.reason if bar else text)

    def _among(self, waiter: Waiter, bar: ReachedLimit | None) -> frozenset[Gpu] | None:
        among = self.sharing.open_to(waiter)
        if bar:
            return bar.gpus if among is None else bar.gpus & among
        return among

    def _narrow(self, eligible: Mask, among: frozenset[Gpu] | None) -> Mask:
        return eligible if among is None else eligible & self.pool.among(among)

    def _bind_chosen(self, waiter: Waiter, choice: Choice) -> Bind:
        shards = min(each.shards for each in choice.decisions)
        why, name_others = "", not self.snapshot.site.hides_jobs
        if self.pool.fleet.explains:
            why = explain.describe(choice, waiter.request, name_others=name_others)
        return self._book(waiter, choice.nodes, choice.numbers, shards, why, choice)

    def _bind_whole(self, waiter: Waiter, node: str, numbers: list[int], reason: str) -> Bind:
        why = explain.describe_whole(node, numbers, reason)
        return self._book(waiter, node, numbers, SHARDS_PER_GPU, why, None)

    def _book(
        self,
        waiter: Waiter,
        node: str,
        numbers: list[int],
        shards: int,
        why: str,
        choice: Choice | None,
    ) -> Bind:
        job, request, ours = waiter.job, waiter.request, node != ANY_NODE
        guest = ours and self.sharing.is_guest(waiter, node)
        now_s = int(self.snapshot.now_s)
        billed_pct = (choice.billed_pct if choice else 100) if self.snapshot.site.bills else 0
        last = job.binding if job.restarts and billed_pct else None
        binding = Binding(
            *(node, tuple(sorted(numbers)), shards, now_s, why, job.nice, guest),
            mem_mib=min(each.memory_mib for each in choice.decisions) if choice else 0,
            limit_mib=choice.limit_mib if choice else 0,
            util_pct=round(100 * choice.demand.load.mean) if choice else 100,
            setbacks=waiter.setbacks,
            since_s=int(waiter.since_s or 0),
            recalls=waiter.recalls,
            ran_s=waiter.ran_s,
            billed_pct=billed_pct,
            rebill=bool(
                last and (last.rebill or (last.billed_pct, last.node) != (billed_pct, node))
            ),
        )
        self.pool.seat(PoolJob(job, request, binding), choice.demand if choice else WHOLE_GPU)
        self.nodes.take(job, node)
        self.room.shrink()
        self.quotas.count(self.pool.seats[job.job_id])
        self.refusals.bound(waiter)
        self._count_task(waiter)
        self.leases.claims.pop(job.job_id, None)
        self.booked.append(job.job_id)
        first = ours and self.sharing.goes_first
        any_gpu = not ours and request.gpus == 1 and self.snapshot.site.can_change_gpu
        return Bind(job, request, binding, first, any_gpu, choice.decisions if choice else ())

    def _count_task(self, waiter: Waiter) -> None:
        if self._tasks is not None:
            self._tasks[waiter.job.array_id] += 1
