"""One cycle's view of the room that there is for each job."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress, product

import numpy as np

from slurm_colo.model import Role
from slurm_colo.placement.arrays import Mask
from slurm_colo.placement.ledger import RESERVED
from slurm_colo.scheduler.mixed import Dedicated
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.pool import Pool, Seat
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.constraint import alike_gpus
from slurm_colo.slurm.records import Gpu, Node


class Room:
    """Masks of GPUs are over the pool's slots."""

    def __init__(
        self, pool: Pool, nodes: Nodes, sharing: Dedicated, snapshot: Snapshot, *, settled: bool
    ) -> None:
        """`settled`: every watcher has had the time to report."""
        self._pool, self._nodes, self._sharing = pool, nodes, sharing
        self._site, self._now_s = snapshot.site, snapshot.now_s
        self._ours = nodes.usable & nodes.watched
        self._unseen = nodes.asleep | (nodes.usable & ~nodes.watched & settled)
        self.may_keep = True  # GPUs are kept for one job at a time
        # Whether Slurm may start a job on GPUs that are not among our empty ones.
        self._any_unmanaged = bool(np.count_nonzero(self._unseen) or self._site.preemption)
        self._most_vacant: dict[bool, int] = {}  # by whether the kept GPUs count
        self._kept: Mask | None = None
        self._kept_until_s = 0.0
        self._claimed: set[Gpu] = set()
        self._roomless: set[object] = set()
        self._stops = stops = snapshot.stops
        self._alone = nodes.alone
        if (stopped := stops.nodes | pool.unlimited) or stops.everywhere:
            self._alone = nodes.alone | nodes.named(stopped) | stops.everywhere
        self._any_stopped = bool(stops.accounts or np.count_nonzero(self._alone))

    def may_have_opening(self, waiter: Waiter) -> bool:
        """A quick test. False if there are surely too few empty GPUs for it."""
        if self._any_unmanaged:
            return True
        spare = self._kept is not None and waiter.end_s(self._now_s) >= self._kept_until_s
        if spare not in self._most_vacant:
            pool = self._pool
            empty = pool.usable & pool.fleet.holds_alone(None) & self._ours[pool.node_of]
            if spare and self._kept is not None:
                empty &= ~self._kept
            self._most_vacant[spare] = int(np.bincount(pool.node_of[empty], minlength=1).max())
        return waiter.request.gpus <= self._most_vacant[spare]

    def shrink(self) -> None:
        """Some GPUs were taken."""
        self._most_vacant.clear()

    def open_to(self, waiter: Waiter, refused: Iterable[str]) -> Mask:
        """The GPUs that the job may take, if it fits beside their tenants."""
        nodes = self._nodes.possible(waiter) & self._nodes.fits(waiter.job) & self._ours
        if refused:
            nodes &= ~self._nodes.named(refused)
        eligible = self._of_nodes(waiter, nodes)
        if self._pool.settings.access.share_with != "anyone":
            eligible &= self._pool.may_share_with(waiter.job)
        if waiter.request.options.role is Role.INFER:  # it cannot be held outside the bubbles
            eligible &= ~self._pool.hosting
        if self._claimed:
            eligible &= ~self._pool.among(self._claimed)
        if self._any_stopped:
            eligible &= self._pool.fleet.holds_alone(None) | ~self._stopped(waiter)
        # As in Slurm's backfill, a job may use kept GPUs if it is gone before they are needed.
        if self._kept is not None and waiter.end_s(self._now_s) >= self._kept_until_s:
            eligible &= ~self._kept
        return eligible

    def _stopped(self, waiter: Waiter) -> Mask:
        """The GPUs on which the job must not join another."""
        pool, accounts = self._pool, self._stops.accounts
        seats = (seat for seat in pool.seats.values() if seat.tenant.job.account in accounts)
        theirs = pool.among(gpu for seat in seats for gpu in seat.gpus) if accounts else False
        result: Mask = self._alone[pool.node_of] | theirs | (waiter.job.account in accounts)
        return result

    def has_empty(self, waiter: Waiter, eligible: Mask) -> bool:
        """Whether the job is sure of a place, whatever its history."""
        pool = self._pool
        empty = eligible & pool.fleet.holds_alone(waiter.request.options.mem_mib)
        counts = np.bincount(pool.node_of[empty], minlength=len(self._nodes.listed))
        roomy = counts >= waiter.request.gpus
        groups = [roomy & self._nodes.below(each) for each in self._nodes.switches(waiter)]
        return any(each.sum() >= waiter.request.node_count for each in groups or [roomy])

    def unmanaged_gpus(
        self, waiter: Waiter, refused: Collection[str], among: Collection[Gpu] | None
    ) -> tuple[str, list[int], str] | None:
        """Whole GPUs that we cannot share out, but on which Slurm would start the job, and why."""
        if not self._any_unmanaged:
            return None
        preempts = self._site.preemption.victims_of(waiter.job)
        if not (preempts or np.count_nonzero(self._unseen)):
            return None
        possible = self._nodes.possible(waiter) & ~self._nodes.named(refused)
        nodes = possible & self._nodes.fits(waiter.job) & self._unseen
        if unseen := dict(self._vacancies(waiter, nodes, among)):
            for names, numbers in self._spans_with(waiter, unseen, refused, among):
                if used := [node for node in unseen if node.name in names.split(",")]:
                    asleep = any(node.asleep for node in used)
                    why = "the node is powered down" if asleep else "the node's watcher is silent"
                    return names, numbers, why
        usable = possible & self._nodes.usable & bool(preempts)
        offers = list(self._vacancies(waiter, usable, among, preempts))
        for first in range(len(offers)):
            if found := self._nodes.alike_gpus(waiter, {n.name: f for n, f in offers[first:]}):
                names, numbers = found
                if any(map(self._pool.on, product(names.split(","), numbers))):
                    return names, numbers, "it preempts the jobs there"
        return None

    def _spans_with(
        self,
        waiter: Waiter,
        unseen: Mapping[Node, list[int]],
        refused: Collection[str],
        among: Collection[Gpu] | None,
    ) -> Iterator[tuple[str, list[int]]]:
        """Below each switch from the lowest, these nodes first, and then those of ours."""
        pool, offers = self._pool, {node.name: free for node, free in unseen.items()}
        if waiter.request.node_count > 1:
            empty = self.open_to(waiter, refused) & pool.fleet.holds_alone(None)
            for slot in (empty if among is None else empty & pool.among(among)).nonzero()[0]:
                offers.setdefault(pool.gpus[slot].node, []).append(pool.gpus[slot].index)
        switches = sorted(self._nodes.switches(waiter), key=lambda each: each.level)
        for names in [each.nodes for each in switches] or [frozenset(offers)]:
            if found := alike_gpus({n: offers[n] for n in offers if n in names}, waiter.request):
                yield found

    def numbers_for_slurm(self, waiter: Waiter) -> list[int] | None:
        """The GPU numbers that are empty on the most nodes, for a job whose node Slurm picks."""
        nodes = self._nodes.possible(waiter) & self._nodes.fits(waiter.job)
        nodes &= self._nodes.usable | self._nodes.asleep
        vacancies = [numbers for _, numbers in self._vacancies(waiter, nodes, None)]
        if len(vacancies) < waiter.request.node_count:
            return None
        count = Counter(number for numbers in vacancies for number in numbers)
        groups = (sorted(numbers, key=lambda number: -count[number]) for numbers in vacancies)
        best = (group[: waiter.request.gpus] for group in groups)
        return max(best, key=lambda group: count[group[-1]], default=None)

    def nodes_for(self, waiter: Waiter) -> list[str]:
        """The nodes on which the job could run if they were empty."""
        slots = self._large_enough(waiter, self._nodes.possible(waiter))
        counts = Counter(self._pool.gpus[slot].node for slot in slots)
        return [node for node, count in counts.items() if count >= waiter.request.gpus]

    def claim(self, gpus: Iterable[Gpu]) -> None:
        """Close them to all later jobs."""
        self._claimed.update(gpus)

    def slots_for(self, waiter: Waiter, refused: Iterable[str]) -> list[int]:
        """The GPUs on which we could start the job if its nodes were empty."""
        nodes = self._nodes.possible(waiter) & self._ours & ~self._nodes.named(refused)
        return self._large_enough(waiter, nodes)

    def keep_for(self, waiter: Waiter, refused: Iterable[str]) -> None:
        """Close to later jobs the GPUs that will be empty soonest for this one, to drain them."""
        if (
            kind := (waiter.terms, waiter.request.options.mem_mib, waiter.job.gres)
        ) in self._roomless:
            return
        self._roomless.add(kind)
        pool, count = self._pool, waiter.request.gpus
        fits, node_of = self._nodes.fits(waiter.job), pool.node_of.tolist()
        taken_mib = (pool.total_mib - pool.fleet.ledger.free_mib[RESERVED]).astype(int)
        # Less for a GPU that should be empty sooner. A server seldom ends by itself.
        columns = pool.ends_s(), pool.serving, taken_mib
        outlook = list(zip(*(column.tolist() for column in columns), strict=True))
        by_node: dict[int, list[int]] = defaultdict(list)
        for slot in sorted(self.slots_for(waiter, refused), key=outlook.__getitem__):
            by_node[node_of[slot]].append(slot)
        # If it lacks CPUs or host memory, the whole node must drain.
        ranked = sorted(
            (slots for slots in by_node.values() if len(slots) >= count),
            key=lambda slots: outlook[slots[count - 1 if fits[node_of[slots[0]]] else -1]],
        )
        if waiter.request.node_count == 1:
            # Where all are empty already, something other than our tenants keeps the job out.
            groups = (slots[:count] if fits[node_of[slots[0]]] else slots for slots in ranked)
            kept = next((slots for slots in groups if outlook[slots[-1]][0]), [])
        else:
            kept = self._alike_slots(waiter, ranked, fits)
        if until_s := max((outlook[slot][0] for slot in kept), default=0):
            self._kept = np.zeros(len(pool.gpus), bool)
            self._kept[kept], self.may_keep = True, False
            self._kept_until_s = until_s if len(kept) == waiter.request.all_gpus else 0

    def _alike_slots(self, waiter: Waiter, ranked: list[list[int]], fits: Mask) -> list[int]:
        """On each node the same GPUs, or all of a node that lacks its CPUs or host memory."""
        gpus, node_of = self._pool.gpus, self._pool.node_of
        by_name = {gpus[slots[0]].node: slots for slots in ranked}
        offers = {name: [gpus[slot].index for slot in slots] for name, slots in by_name.items()}
        names, numbers = self._nodes.alike_gpus(waiter, offers) or ("", [])
        return [
            slot
            for name in filter(None, names.split(","))
            for slot in by_name[name]
            if gpus[slot].index in numbers or not fits[node_of[slot]]
        ]

    def _of_nodes(self, waiter: Waiter, nodes: Mask) -> Mask:
        eligible: Mask = nodes[self._pool.node_of] & self._pool.usable
        if waiter.job.gres and (pinned := self._pinned(waiter)):
            eligible &= np.isin(self._pool.index_of, list(pinned))
        return eligible

    def _large_enough(self, waiter: Waiter, nodes: Mask) -> list[int]:
        large = self._pool.total_mib >= (waiter.request.options.mem_mib or 0)
        slots: list[int] = (self._of_nodes(waiter, nodes) & large).nonzero()[0].tolist()
        return slots

    def _pinned(self, waiter: Waiter) -> frozenset[int]:
        return frozenset() if self._site.can_change_gpu else waiter.job.pinned_gpus

    def _yields(self, seat: Seat, preempts: Collection[str]) -> bool:
        """Slurm would not preempt a job whose shards it has forgotten, but start another beside."""
        ranked = self._site.preemption.classes(seat.tenant.job)[0]
        return ranked in preempts and seat.began_s > self._site.forgotten_before_s

    def _vacancies(
        self,
        waiter: Waiter,
        nodes: Mask,
        among: Collection[Gpu] | None,
        preempts: Collection[str] = (),
    ) -> Iterator[tuple[Node, list[int]]]:
        """The nodes with enough GPUs that have no tenant, or only preemptible ones."""
        pinned = self._pinned(waiter)
        for node in compress(self._nodes.listed, nodes.tolist()):
            tenants = {
                number: self._pool.on((node.name, number))
                for number in sorted(node.pool_gpus & (pinned or node.pool_gpus))
                if (among is None or (node.name, number) in among)
                and number not in self._sharing.held_whole(node.name)
            }
            free = [n for n, on in tenants.items() if all(self._yields(s, preempts) for s in on)]
            if len(free) >= waiter.request.gpus:
                yield node, sorted(free, key=lambda number: len(tenants[number]))
