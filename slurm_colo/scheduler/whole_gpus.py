"""When a job that finds no shared GPU could have whole ones, on its partition's other nodes."""

from dataclasses import replace

import numpy as np

from slurm_colo.model import Role
from slurm_colo.scheduler.nodes import Nodes
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.scheduler.waiter import Waiter
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs, rank
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


def may_release(job: Job, request: Request, *, can_change_gpu: bool) -> bool:
    """A server's script counts on our variables, such as its port."""
    bound_for_good = job.holds_shards and not can_change_gpu
    return not (bound_for_good or request.needs_shards or request.options.role is Role.INFER)


class WholeGpus:
    """One cycle's."""

    def __init__(self, ordinary: OrdinaryJobs, snapshot: Snapshot) -> None:
        others = ordinary.nodes
        self._nodes = Nodes(
            [
                replace(n, pool_gpus=frozenset(range(n.gpus)), features=n.features | n.models)
                for n in others
            ],
            (),
        )
        self._nodes.begin(snapshot.now_s, snapshot.reservations, ())
        self._free = np.array([node.free_gpus for node in others])
        firsts = (ordinary.first.get(node.name) for node in others)
        self._rivals = [job and rank(job) for job in firsts]
        self._site = snapshot.site
        self.hopeless: set[str] = set()  # jobs come in order, so what fails for one fails later

    def take(self, waiter: Waiter) -> str | None:
        """Why the job is better off in Slurm's own queue, if it is."""
        job, request, nodes = waiter.job, waiter.request, self._nodes
        if waiter.terms in self.hopeless or not may_release(
            job, request, can_change_gpu=self._site.can_change_gpu
        ):
            return None
        suitable = nodes.possible(waiter) & (nodes.usable | nodes.asleep)
        idle = nodes.fits(job) & (self._free >= request.gpus)
        leads = [
            number
            for number in suitable.nonzero()[0].tolist()
            if not (rival := self._rivals[number]) or waiter.rank > rival
        ]
        if len(free := [number for number in leads if idle[number]]) >= request.node_count:
            for number in free[: request.node_count]:
                self._free[number] -= request.gpus
                nodes.take(job, nodes.listed[number].name)
            return "its partition has whole GPUs free"
        # Those behind it would take each GPU as it comes free, before we could see it.
        if len(leads) >= request.node_count and any(self._rivals[number] for number in leads):
            for number in leads:
                self._rivals[number] = waiter.rank
            return "it is next in its partition's queue for whole GPUs"
        self.hopeless.add(waiter.terms)
        return None
