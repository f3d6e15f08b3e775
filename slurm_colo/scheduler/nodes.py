"""Which nodes a job may run on, and which of them have its CPUs and host memory free."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from slurm_colo.placement.arrays import Mask
from slurm_colo.slurm.constraint import meets
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Request

Hosts = Callable[[str], frozenset[str]]


class Room:
    """As of one listing from Slurm. Masks are over the nodes, in the order given."""

    def __init__(self, nodes: Sequence[Node], watched: Collection[str], hosts: Hosts) -> None:
        self._nodes, self._hosts = nodes, hosts
        self._numbers = {node.name: number for number, node in enumerate(nodes)}
        self._usable = np.array([node.usable for node in nodes], bool)
        self._watched = np.array([node.name in watched for node in nodes], bool)
        self._cpus = np.array([node.free_cpus for node in nodes], np.int64)
        self._mem_mib = np.array([node.free_mem_mib for node in nodes], np.int64)
        self._allowed: dict[object, Mask] = {}

    def take(self, job: Job, node: str) -> None:
        """Count a bound job that Slurm has yet to start."""
        if (number := self._numbers.get(node)) is not None:
            self._cpus[number] -= job.cpus
            self._mem_mib[number] -= job.mem_mib

    def open_to(self, job: Job, request: Request) -> Mask:
        fits = (self._cpus >= job.cpus) & (self._mem_mib >= job.mem_mib)
        result: Mask = self.allowed(job, request) & self._usable & self._watched & fits
        return result

    def in_service_for(self, job: Job, request: Request) -> Mask:
        result: Mask = self.allowed(job, request) & self._usable
        return result

    def allowed(self, job: Job, request: Request) -> Mask:
        key = request.model, request.nodes, request.exclude, request.gpus, job.constraint
        if key not in self._allowed:
            allows = [self._allows(job, request, node) for node in self._nodes]
            self._allowed[key] = np.array(allows, bool)
        return self._allowed[key]

    def obstacles(self, job: Job, request: Request) -> str:
        """Why the job has no GPU to choose from."""
        left = self.allowed(job, request)
        if not left.any():
            return "no pool node has its GPUs and matches its -w, -x and -C; cancel and resubmit it"
        reasons = []
        for text, blocked in (
            ("drained, down or reserved", ~self._usable),
            ("no watcher reporting", ~self._watched),
            (f"fewer than {job.cpus} CPUs free", self._cpus < job.cpus),
            ("too little host memory free", self._mem_mib < job.mem_mib),
            ("no GPU that it may use", left),
        ):
            numbers = (left & blocked).nonzero()[0].tolist()
            left = left & ~blocked
            if len(numbers) > 3:
                reasons.append(f"{len(numbers)} nodes: {text}")
            elif numbers:
                reasons.append(f"{', '.join(self._nodes[n].name for n in numbers)}: {text}")
        return "; ".join(reasons)

    def _allows(self, job: Job, request: Request, node: Node) -> bool:
        return (
            len(node.pool_gpus) >= request.gpus
            and (not request.model or request.model in node.features)
            and (not request.nodes or node.name in self._hosts(request.nodes))
            and not (request.exclude and node.name in self._hosts(request.exclude))
            and meets(job.constraint, node.features)
        )
