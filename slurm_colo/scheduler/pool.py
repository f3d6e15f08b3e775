"""The one book of who is on which GPU. It lasts from cycle to cycle, and takes in only changes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np
from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.model import Role, Run
from slurm_colo.placement import Demand, Fleet
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.placement.demand import Lends
from slurm_colo.rpc.messages import GpuStatus
from slurm_colo.scheduler.needs import WHOLE_GPU, adapted, lending
from slurm_colo.scheduler.snapshot import Demands, DemandUnknownError, NodeState, PoolJob
from slurm_colo.slurm.constraint import hosts
from slurm_colo.slurm.records import ANY_NODE, SHARDS_PER_GPU, Gpu, Job, Node
from slurm_colo.slurm.request import Request

_NOBODY, _SEVERAL = -1, -2  # whose jobs are on a GPU, where it is not one owner's number


@dataclass(slots=True, eq=False)
class Seat:
    """A job that has its GPUs, whether or not it has started."""

    tenant: PoolJob
    gpus: Sequence[Gpu]
    demand: Demand | None = None  # worked out once; the job's own samples take over from there
    run: Run | None = None
    handles: Sequence[int] = ()  # in the fleet
    protected: bool = False  # as the fleet was told, like the next
    lends: Lends = Lends.NOTHING

    @property
    def began_s(self) -> float:
        binding = self.tenant.binding
        return binding.bound_s if binding else self.tenant.job.eligible_s

    @property
    def end_s(self) -> float:
        """When its time limit runs out."""
        return self.began_s + 60 * (self.tenant.job.time_limit_min or math.inf)


class Pool:
    """The fleet has the GPUs whose watchers report. A GPU's slot is its place there."""

    def __init__(self, settings: Settings, *, crowded: bool = False, explains: bool = True) -> None:
        self.all_preloaded = False  # for a replay, which has no watchers to say it of each job
        self.settings, self._crowded, self._explains = settings, crowded, explains
        self.seats: dict[str, Seat] = {}  # by job id
        self.leased: set[Seat] = set()
        self.gpus: list[GpuStatus] = []  # by slot
        self._on: dict[Gpu, dict[str, Seat]] = defaultdict(dict)
        self._states: Mapping[str, NodeState] = {}
        self._nodes: Sequence[Node] = ()
        self.unlimited: set[str] = set()  # nodes that can limit no job, so that none may share
        self._layout: list[object] = []
        self._owner_numbers: dict[object, int] = {}
        self.fleet = self._new_fleet()
        self._lay_out([])

    def on(self, gpu: Gpu) -> Collection[Seat]:
        return self._on[gpu].values()

    def observe(
        self, nodes: Sequence[Node], states: Mapping[str, NodeState], demands: Demands
    ) -> None:
        """Take in what the watchers say of the GPUs and of the jobs on them."""
        self._demands = demands
        if nodes is self._nodes and states is self._states:
            return
        self._nodes, self._states = nodes, states
        rebuilt = self._lay_out(nodes)
        self.usable = np.array([gpu.usable for gpu in self.gpus], bool)
        self.unlimited = {gpu.node for gpu in self.gpus if not gpu.limits}
        self._seen: dict[str, list[Gpu]] = defaultdict(list)
        self._unholdable: set[str] = set()
        self._protected: set[str] = set()
        self._preloaded: set[str] = set()
        self.hosting = np.zeros(len(self.gpus), bool)  # GPUs with a protected trainer
        self.serving = np.zeros(len(self.gpus), bool)
        self.fleet.ledger.set_gpus(
            [gpu.stray_mib for gpu in self.gpus], [gpu.swap_mib for gpu in self.gpus]
        )
        for slot, gpu in enumerate(self.gpus):
            hopeless = any(job.slo and job.slo.state == "unattainable" for job in gpu.jobs)
            self.fleet.close_to_training(slot, hopeless)
            for status in gpu.jobs:
                self._seen[status.job_id].append((gpu.node, gpu.index))
                if not status.holdable:
                    self._unholdable.add(status.job_id)
                if status.preload:
                    self._preloaded.add(status.job_id)
                if status.role == "infer":
                    self.serving[slot] = True
                if status.protected:
                    self._protected.add(status.job_id)
                    self.hosting[slot] = True
        for seat in list(self.seats.values()):
            if rebuilt or len(seat.handles) < len(seat.gpus):
                self._enter(seat)
            self.seat(seat.tenant)
            self._review_headroom(seat)
        for slot in range(len(self.gpus)):
            self._note_swapping(slot)

    def seat(self, tenant: PoolJob, demand: Demand | None = None) -> None:
        """Book a job on its GPUs, or bring its booking up to date."""
        job_id, gpus = tenant.job.job_id, self._gpus_of(tenant)
        seat = self.seats.get(job_id)
        if seat and (seat.gpus != gpus or seat.tenant.binding != tenant.binding):
            self.unseat(job_id)
            seat = None
        state = self._states.get(gpus[0][0]) if gpus else None
        run = state.runs.get(job_id) if state else None
        if not seat:
            seat = self.seats[job_id] = Seat(tenant, gpus, demand, run)
            for gpu in gpus:
                self._on[gpu][job_id] = seat
            if gpus and tenant.binding and tenant.request and tenant.request.options.lease_s:
                self.leased.add(seat)
            self._enter(seat)
            return
        if tenant.job.time_limit_min != seat.tenant.job.time_limit_min or not tenant.binding:
            self._ends_s.fill(np.nan)
        seat.tenant, holdable = tenant, seat.demand and seat.demand.holdable
        changed = seat.protected != (job_id in self._protected) or run is not seat.run
        if (
            changed
            or seat.lends != self._lending(seat)
            or (holdable and job_id in self._unholdable)
        ):
            seat.run = run
            self._enter(seat)

    def unseat(self, job_id: str) -> None:
        if seat := self.seats.pop(job_id, None):
            self.leased.discard(seat)
            for gpu in seat.gpus:
                del self._on[gpu][job_id]
                if (slot := self.slots.get(gpu)) is not None:
                    self.fleet.remove(job_id, slot)
                    self._note_tenants(gpu, slot)

    def ends_s(self) -> Floats:
        """By slot, when its last tenant's time limit runs out. 0 if it is empty."""
        for slot in np.isnan(self._ends_s).nonzero()[0].tolist():
            seats = self.on((self.gpus[slot].node, self.gpus[slot].index))
            self._ends_s[slot] = max([0, *[seat.end_s for seat in seats]])
        return self._ends_s

    def reserved_mib(self) -> dict[str, int]:
        """By job id, what it has now on each of its GPUs. Only lending ever shrinks that."""
        sizes = self.fleet.ledger.reserved_mib()
        return {
            key: int(sizes[seat.handles[0]]) for key, seat in self.seats.items() if seat.handles
        }

    def may_share_with(self, job: Job) -> Mask:
        """Where the site does not let anyone share with anyone."""
        result: Mask = (self._owners == _NOBODY) | (self._owners == self._owner(job))
        return result

    def replicas(self, job: Job, request: Request) -> list[Gpu]:
        """The GPUs of the user's other servers with the same name, or else the same program."""
        name, kind = request.options.name, self._demands.kind
        return [
            gpu
            for seat in self.seats.values()
            if (other := seat.tenant).job.uid == job.uid
            and other.request
            and other.request.options.role is Role.INFER
            and other.request.options.name == name
            and (name or kind(other.job) == kind(job))
            for gpu in seat.gpus
        ]

    def among(self, gpus: Iterable[Gpu]) -> Mask:
        mask = np.zeros(len(self.gpus), bool)
        mask[[self.slots[gpu] for gpu in gpus if gpu in self.slots]] = True
        return mask

    def links(self, slot: int) -> list[int]:
        gpu = self.gpus[slot]
        return [self.slots[key] for peer in gpu.links if (key := (gpu.node, peer)) in self.slots]

    def _gpus_of(self, tenant: PoolJob) -> list[Gpu]:
        job, binding = tenant.job, tenant.binding
        if binding and binding.node != ANY_NODE:
            return binding.places
        if job.pending:
            return []
        if numbers := job.pinned_gpus:  # Slurm chose the node
            return list(product(sorted(hosts(job.node)), sorted(numbers)))
        return list(tenant.picked) or self._seen.get(job.job_id, [])

    def _enter(self, seat: Seat) -> None:
        """Tell the fleet."""
        job, binding = seat.tenant.job, seat.tenant.binding
        seat.protected = job.job_id in self._protected
        slots = {gpu: self.slots[gpu] for gpu in seat.gpus if gpu in self.slots}
        if not slots:
            seat.handles = ()
            return
        demand = self._demand_of(seat, self.gpus[min(slots.values())].model)
        shards, limit_mib = (binding.shards, binding.limit_mib) if binding else (SHARDS_PER_GPU, 0)
        seat.lends = lends = self._lending(seat)
        seat.handles = [
            self.fleet.add(
                job.job_id,
                slot,
                demand,
                run=seat.run,
                shards=shards,
                limit_mib=limit_mib,
                lends=lends,
            )
            for slot in slots.values()
        ]
        for gpu, slot in slots.items():
            self._note_tenants(gpu, slot)
            self._note_swapping(slot)

    def _note_swapping(self, slot: int) -> None:
        for status in self.gpus[slot].jobs if self.gpus[slot].swap_mib else ():
            residue_mib = status.residue_mib if status.swappable else None
            self.fleet.set_swappable(status.job_id, slot, residue_mib, dormant=status.dormant)

    def _lending(self, seat: Seat) -> Lends:
        job = seat.tenant.job
        preloaded = self.all_preloaded or job.job_id in self._preloaded
        return lending(seat.demand or WHOLE_GPU, job, preloaded=preloaded)

    def _demand_of(self, seat: Seat, gpu_model: str) -> Demand:
        job, request, binding = seat.tenant.job, seat.tenant.request, seat.tenant.binding
        if not (request and binding) or binding.node == ANY_NODE:
            return WHOLE_GPU
        if not seat.demand:
            try:
                demand = self._demands.of(job, request, gpu_model)
            except DemandUnknownError:
                return WHOLE_GPU
            seat.demand = adapted(demand, job, request, binding.setbacks, self.settings)
            if binding.mem_mib:  # what it was promised, whatever the history has learned since
                seat.demand = replace(seat.demand, memory_mib=binding.mem_mib)
        if seat.demand.holdable and job.job_id in self._unholdable:
            seat.demand = replace(seat.demand, holdable=False)
        if seat.protected:  # as beside a server, others get the time that it leaves
            return replace(seat.demand, inference=True, has_slo=True)
        return seat.demand

    def _review_headroom(self, seat: Seat) -> None:
        """Every run of a service adds to what is known of it, also while this one goes on."""
        job, request = seat.tenant.job, seat.tenant.request
        if request and seat.handles and seat.demand and seat.demand.has_slo:
            model = next(self.gpus[self.slots[gpu]].model for gpu in seat.gpus if gpu in self.slots)
            with suppress(DemandUnknownError):
                headroom = self._demands.of(job, request, model).headroom
                for handle in seat.handles:
                    self.fleet.set_headroom(handle, headroom)

    def _note_tenants(self, gpu: Gpu, slot: int) -> None:
        self._ends_s[slot] = np.nan
        if self.settings.access.share_with != "anyone":
            owners = {self._owner(seat.tenant.job) for seat in self.on(gpu)}
            self._owners[slot] = _SEVERAL if len(owners) > 1 else min(owners, default=_NOBODY)

    def _owner(self, job: Job) -> int:
        """The same number for jobs that the site lets share."""
        # Without accounting there are no accounts, and then each user is one.
        by_account = self.settings.access.share_with == "account"
        owner = (by_account and job.account) or job.uid
        return self._owner_numbers.setdefault(owner, len(self._owner_numbers))

    def _new_fleet(self) -> Fleet:
        self._owners = np.zeros(0, np.intp)
        settings = self.settings
        return Fleet(
            [],
            settings.placement,
            shards=None if str(settings.placement.policy) == "shards" else SHARDS_PER_GPU,
            min_run_s=settings.history.min_run_s,
            crowded=self._crowded,
            explains=self._explains,
        )

    def _lay_out(self, nodes: Sequence[Node]) -> bool:
        """True if the fleet had to be made anew, which it need not be for GPUs added at its end."""
        placed = [
            (number, gpu)
            for number, node in enumerate(nodes)
            if node.name in self._states
            for gpu in self._states[node.name].gpus
            if gpu.index in node.pool_gpus
        ]
        self.gpus = [gpu for _, gpu in placed]
        before = self._layout
        self._layout = [(n, gpu.node, gpu.index, gpu.uuid, gpu.total_mib) for n, gpu in placed]
        if before and self._layout == before:
            return False
        if rebuilt := self._layout[: len(before)] != before:
            self.fleet = self._new_fleet()
        added = placed[len(self.fleet) :]
        self.fleet.extend([gpu.total_mib for _, gpu in added])
        self._owners = np.append(self._owners, np.full(len(added), _NOBODY))
        self._ends_s = np.full(len(placed), np.nan)  # until it is asked for
        self.slots = {(gpu.node, gpu.index): slot for slot, gpu in enumerate(self.gpus)}
        self.node_of = np.array([number for number, _ in placed], np.intp)
        self.index_of = np.array([gpu.index for gpu in self.gpus], np.intp)
        self.total_mib = np.array([gpu.total_mib for gpu in self.gpus], np.intp)
        models = np.array([gpu.model for gpu in self.gpus])
        self.models = {str(model): models == model for model in np.unique(models)}
        return rebuilt
