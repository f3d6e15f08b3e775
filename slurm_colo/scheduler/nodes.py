"""Which nodes a job may run on, and which of them have its CPUs and host memory free."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from slurm_colo.placement.arrays import Mask
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.constraint import alike_gpus, allows
from slurm_colo.slurm.records import ALONE, Job, Node
from slurm_colo.slurm.reservations import Reservation
from slurm_colo.slurm.topology import Switch


class Nodes:
    """As of one listing from Slurm. Masks are over the nodes in their order; don't change one."""

    def __init__(self, nodes: Sequence[Node], watched: Collection[str]) -> None:
        self.listed = nodes
        self._numbers = {node.name: number for number, node in enumerate(nodes)}
        self.usable = np.array([node.usable for node in nodes], bool)
        self.asleep = np.array([node.asleep for node in nodes], bool)
        self.alone = np.array([ALONE in node.features for node in nodes], bool)
        self.watched = self.named(watched)
        sizes = [(n.cpus, n.mem_mib, n.free_cpus, n.free_mem_mib) for n in nodes]
        self._cpus, self._mem_mib, *self._listed_free = np.array(sizes, np.int64).reshape(-1, 4).T
        self._least_cpus = min((node.cpus for node in nodes), default=0)
        self._least_mem_mib = min((node.mem_mib for node in nodes), default=0)
        self._allowed: dict[object, Mask] = {}
        self._below: dict[Switch, Mask] = {}
        self.begin(0, (), ())

    def begin(
        self, now_s: float, reservations: Iterable[Reservation], switches: Sequence[Switch]
    ) -> None:
        """Start a cycle."""
        self._now_s, self._switches = now_s, switches
        self._reservations = [(r, self.named(r.nodes)) for r in reservations if r.end_s > now_s]
        self._free_cpus, self._free_mem_mib = (column.copy() for column in self._listed_free)
        self._fitting: dict[tuple[int, int], Mask] = {}

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.listed), bool)
        mask[[self._numbers[name] for name in names if name in self._numbers]] = True
        return mask

    def below(self, switch: Switch) -> Mask:
        if switch not in self._below:
            self._below[switch] = self.named(switch.nodes)
        return self._below[switch]

    def switches(self, waiter: Waiter) -> list[Switch]:
        """The job must lie below one of these. Without any, Slurm is asked by a bind."""
        if (count := waiter.request.node_count) == 1 or not self._switches:
            return []
        suitable = self._large_enough(waiter)
        return [each for each in self._switches if (suitable & self.below(each)).sum() >= count]

    def alike_gpus(
        self, waiter: Waiter, offers: Mapping[str, Sequence[int]]
    ) -> tuple[str, list[int]] | None:
        return alike_gpus(offers, waiter.request, [each.nodes for each in self.switches(waiter)])

    def take(self, job: Job, nodes: str, times: int = 1) -> None:
        """Count a bound job that Slurm has yet to start; or with -1, one that is about to end."""
        self._fitting.clear()
        for number in (self._numbers[name] for name in nodes.split(",") if name in self._numbers):
            self._free_cpus[number] -= times * job.cpus
            self._free_mem_mib[number] -= times * job.mem_mib

    def holds(self, node: str, *jobs: Job, without: Sequence[Job] = ()) -> bool:
        """Whether all of these would fit beside what runs there."""
        number = self._numbers[node]
        cpus = sum(job.cpus for job in jobs) - sum(job.cpus for job in without)
        mem_mib = sum(job.mem_mib for job in jobs) - sum(job.mem_mib for job in without)
        return bool(cpus <= self._free_cpus[number] and mem_mib <= self._free_mem_mib[number])

    def fits(self, job: Job) -> Mask:
        if (key := (job.cpus, job.mem_mib)) not in self._fitting:
            self._fitting[key] = (self._free_cpus >= job.cpus) & (self._free_mem_mib >= job.mem_mib)
        return self._fitting[key]

    def possible(self, waiter: Waiter) -> Mask:
        """Where the job could run now if the node were in service and empty."""
        large = self._large_enough(waiter)
        reserves = self._reservations or waiter.job.reservation
        return large & ~self._reserved(waiter) if reserves else large

    def obstacles(self, waiter: Waiter, refused: Mapping[str, str]) -> str:
        """Why the job has no GPU to choose from. `refused`: Slurm's reason, by node."""
        job, left = waiter.job, self._large_enough(waiter)
        if 0 < left.sum() < waiter.request.node_count:
            return "too few shared nodes suit it; cancel and resubmit it"
        if not left.any():
            return (
                "no shared node has its GPUs, CPUs and memory, matches its -w, -x and -C, "
                "and is in a partition of its that is up"
            )
        reasons = []
        for text, blocked in (
            ("drained or down", ~(self.usable | self.asleep)),
            ("closed to it by a reservation", self._reserved(waiter)),
            *((why, self.named([node])) for node, why in refused.items()),
            (f"fewer than {job.cpus} CPUs free", self._free_cpus < job.cpus),
            ("too little host memory free", self._free_mem_mib < job.mem_mib),
            ("powered down, and its GPUs are taken", self.asleep),
            ("no watcher reporting", ~self.watched),
            ("no GPU that it may use", left),
        ):
            numbers = (left & blocked).nonzero()[0].tolist()
            left = left & ~blocked
            if len(numbers) > 3:
                reasons.append(f"{len(numbers)} nodes: {text}")
            elif numbers:
                reasons.append(f"{', '.join(self.listed[n].name for n in numbers)}: {text}")
        return "; ".join(reasons)

    def _large_enough(self, waiter: Waiter) -> Mask:
        job, request = waiter.job, waiter.request
        key = (
            request.model,
            request.nodes,
            request.exclude,
            request.gpus,
            job.constraint,
            job.partition,
        )
        if key not in self._allowed:
            self._allowed[key] = np.array([allows(n, job, request) for n in self.listed], bool)
        if job.cpus <= self._least_cpus and job.mem_mib <= self._least_mem_mib:
            return self._allowed[key]
        return self._allowed[key] & (self._cpus >= job.cpus) & (self._mem_mib >= job.mem_mib)

    def _reserved(self, waiter: Waiter) -> Mask:
        """Where a reservation surely keeps the job out. In any doubt, Slurm is asked by a bind."""
        job = waiter.job
        closed, own = np.zeros((2, len(self.listed)), bool)
        end_s = self._now_s + 60 * (job.time_min_min or job.time_limit_min or math.inf)
        confined = bool(job.reservation)
        for reservation, nodes in self._reservations:
            if reservation.name in job.reservation.split(","):
                if reservation.start_s <= self._now_s:
                    own |= nodes
                confined &= not reservation.flexible
            elif reservation.start_s < end_s and not reservation.porous:
                closed |= nodes
        result: Mask = ~own if confined else closed & ~own
        return result
