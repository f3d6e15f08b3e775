"""The pool's GPUs and their tenants. It lasts from tick to tick, and takes in only the changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from slurm_colo.config import Settings
from slurm_colo.dispatcher.demands import WHOLE_GPU, Demands
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.model import Run
from slurm_colo.placement import Action, Decision, Demand, Fleet
from slurm_colo.placement.arrays import Mask
from slurm_colo.rpc.messages import GpuStatus
from slurm_colo.scheduler.nodes import Hosts, Room
from slurm_colo.slurm.records import SHARDS_PER_GPU, Gpu, Job, Node
from slurm_colo.slurm.request import Binding, Request

_NOBODY, _SEVERAL = -1, -2  # whose jobs are on a GPU, where it is not one owner's number


@dataclass(frozen=True)
class Choice:
    """A decision for each of the job's GPUs. Without `gpus`, the one decision is to wait."""

    decisions: Sequence[Decision]
    gpus: Sequence[GpuStatus] = ()
    demand: Demand = WHOLE_GPU


class _Seat(NamedTuple):
    demand: Demand
    shards: int
    run: Run | None


class Pool:
    """A GPU's slot is its place in the fleet."""

    def __init__(self, settings: Settings, demands: Demands, hosts: Hosts) -> None:
        self._settings, self._demands, self._hosts = settings, demands, hosts
        self._gpus: list[GpuStatus] = []
        self._layout: object = None
        self._fleet = Fleet([], settings.placement)
        self._seats: dict[tuple[str, int], _Seat] = {}  # by job id and slot
        self._owner_numbers: dict[object, int] = {}

    def refresh(
        self, nodes: Sequence[Node], states: Mapping[str, NodeState], tenants: Iterable[Job]
    ) -> None:
        """Count the tenants anew. Slurm 22.05 forgets their shards when it restarts."""
        self._states, self._room = states, Room(nodes, states, self._hosts)
        self._lay_out(nodes)
        self._open = np.array([gpu.usable for gpu in self._gpus], bool)
        self._owners = np.full(len(self._gpus), _NOBODY)
        self._held = np.zeros(len(self._gpus), np.intp)
        self._ends_s = np.zeros(len(self._gpus))  # when its tenants' time limits have all run out
        self._keeping = False
        self._roomless: set[object] = set()
        seen: dict[str, list[int]] = {}
        for slot, gpu in enumerate(self._gpus):
            hopeless = any(job.slo and job.slo.state == "unattainable" for job in gpu.jobs)
            self._fleet.close_to_training(slot, hopeless)
            for status in gpu.jobs:
                seen.setdefault(status.job_id, []).append(slot)
        self._before, self._seats = self._seats, {}
        for job in tenants:
            if binding := job.binding:
                self.add(job, binding)
            else:  # a restored job, whose GPUs Slurm chose
                for slot in seen.get(job.job_id, []):
                    self._seat(job, slot, _Seat(WHOLE_GPU, SHARDS_PER_GPU, None))
        for job_id, slot in self._before.keys() - self._seats.keys():
            self._fleet.remove(job_id, slot)
        self._before = {}

    def add(self, job: Job, binding: Binding, demand: Demand | None = None) -> None:
        state = self._states.get(binding.node)
        run = state.runs.get(job.job_id) if state else None
        for index in binding.gpus:
            if (slot := self._slots.get((binding.node, index))) is not None:
                demand = demand or self._demands.of_tenant(job, self._gpus[slot].model, run)
                self._seat(job, slot, _Seat(demand, binding.shards, run))
        if job.pending:
            self._room.take(job, binding.node)

    def choose(self, job: Job, request: Request, among: Iterable[Gpu] | None = None) -> Choice:
        """Prefer joining a GPU, then opening one. A job's demand differs by GPU model."""
        eligible = self._eligible(job, request, self._room.open_to)
        if not eligible.any():
            return Choice([Decision(Action.WAIT, self._room.obstacles(job, request))])
        if among is not None:
            slots = [self._slots[gpu] for gpu in among if gpu in self._slots]
            eligible &= np.isin(np.arange(eligible.size), slots)
            if not eligible.any():
                return Choice([Decision(Action.WAIT, "the GPUs are taken, or others come first")])
        choices = [
            self._decide(self._demands.of(job, request, model), request.gpus, eligible & of_model)
            for model, of_model in self._models.items()
            if (eligible & of_model).any()
        ]
        return min(choices, key=lambda choice: list(Action).index(choice.decisions[0].action))

    def nodes_for(self, job: Job, request: Request) -> list[str]:
        """The nodes on which the job could run if they were empty."""
        eligible = self._room.allowed(job, request)[self._node_of]
        counts = Counter(
            gpu.node
            for gpu in compress(self._gpus, eligible)
            if gpu.usable and gpu.total_mib >= (request.options.mem_mib or 0)
        )
        return [node for node, count in counts.items() if count >= request.gpus]

    def keep_room_for(self, job: Job, request: Request) -> None:
        """Close to later jobs the GPUs that will be free soonest for this one, to drain them."""
        if self._keeping or (kind := (request, job.constraint, job.gres)) in self._roomless:
            return
        self._roomless.add(kind)
        eligible = self._eligible(job, request, self._room.in_service_for, any_owner=True)
        outlook = {slot: self._outlook(slot) for slot in eligible.nonzero()[0].tolist()}
        by_node: dict[int, list[int]] = {}
        for slot in sorted(outlook, key=outlook.__getitem__):
            if self._gpus[slot].total_mib >= (request.options.mem_mib or 0):
                by_node.setdefault(int(self._node_of[slot]), []).append(slot)
        groups = [slots for slots in by_node.values() if len(slots) >= request.gpus]
        if groups:
            slots = min(groups, key=lambda slots: outlook[slots[request.gpus - 1]])
            # If it lacks CPUs or host memory, the whole node must drain.
            fits = self._room.open_to(job, request)[self._node_of[slots[0]]]
            self._open[slots[: request.gpus] if fits else slots] = False
            self._keeping = True

    def _outlook(self, slot: int) -> tuple[float, bool, int]:
        """Less for a GPU that should be empty sooner. A server seldom ends by itself."""
        serving = any(job.role == "infer" for job in self._gpus[slot].jobs)
        return float(self._ends_s[slot]), serving, int(self._held[slot])

    def _lay_out(self, nodes: Sequence[Node]) -> None:
        placed = [
            (number, gpu)
            for number, node in enumerate(nodes)
            if node.name in self._states
            for gpu in self._states[node.name].gpus
            if gpu.index in node.pool_gpus
        ]
        self._gpus = [gpu for _, gpu in placed]
        layout = [(number, gpu.node, gpu.index, gpu.uuid) for number, gpu in placed]
        if layout == self._layout:
            return
        self._layout = layout
        self._slots = {(gpu.node, gpu.index): slot for slot, gpu in enumerate(self._gpus)}
        self._node_of = np.array([number for number, _ in placed], np.intp)
        self._index_of = np.array([gpu.index for gpu in self._gpus], np.intp)
        models = np.array([gpu.model for gpu in self._gpus])
        self._models = {str(model): models == model for model in np.unique(models)}
        self._seats = {}
        self._fleet = Fleet(
            [gpu.total_mib for gpu in self._gpus],
            self._settings.placement,
            shards=SHARDS_PER_GPU,
            min_run_s=self._settings.history.min_run_s,
        )

    def _seat(self, job: Job, slot: int, seat: _Seat) -> None:
        key = job.job_id, slot
        before, self._seats[key] = self._before.get(key), seat
        if not (before and before.demand is seat.demand and before.run is seat.run):
            self._fleet.add(job.job_id, slot, seat.demand, run=seat.run, shards=seat.shards)
        self._held[slot] += seat.shards
        began_s = job.binding.bound_s if job.binding else job.eligible_s
        self._ends_s[slot] = max(self._ends_s[slot], began_s + 60 * (job.time_limit_min or np.inf))
        owner = self._owner(job)
        self._owners[slot] = owner if self._owners[slot] in (_NOBODY, owner) else _SEVERAL

    def _owner(self, job: Job) -> int:
        """The same number for jobs that the site lets share."""
        # Without accounting there are no accounts, and then each user is one.
        owners = {"anyone": None, "account": job.account or job.uid, "user": job.uid}
        owner = owners[self._settings.access.share_with]
        return self._owner_numbers.setdefault(owner, len(self._owner_numbers))

    def _eligible(
        self,
        job: Job,
        request: Request,
        nodes: Callable[[Job, Request], Mask],
        any_owner: bool = False,
    ) -> Mask:
        eligible: Mask = nodes(job, request)[self._node_of] & self._open
        if not any_owner:
            eligible &= (self._owners == _NOBODY) | (self._owners == self._owner(job))
        if (pinned := job.pinned_gpus) and not self._settings.slurm.mixed:  # which is never 22.05
            eligible &= np.isin(self._index_of, list(pinned))
        return eligible

    def _decide(self, demand: Demand, count: int, eligible: Mask) -> Choice:
        if count == 1:
            decisions = [self._fleet.decide(demand, eligible)]
        else:
            decisions = self._fleet.decide_group(
                demand, count, eligible, self._node_of, self._links
            )
        gpus = [self._gpus[decision.gpu] for decision in decisions if decision.gpu is not None]
        return Choice(decisions, gpus, demand)

    def _links(self, slot: int) -> list[int]:
        gpu = self._gpus[slot]
        return [self._slots[key] for peer in gpu.links if (key := (gpu.node, peer)) in self._slots]
