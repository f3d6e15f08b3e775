"""A parked job, with what the scheduler remembers of it from cycle to cycle."""

import math
from dataclasses import dataclass, field

from slurm_colo.scheduler.actions import Wait
from slurm_colo.slurm.ordinary_jobs import Rank
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


def terms_of(job: Job, request: Request) -> str:
    """The same for jobs that Slurm would treat alike. It is text, since that hashes only once."""
    array_id = None if job.task is None else job.array_id
    return repr(
        (
            *(job.uid, job.account, job.qos, job.reservation, job.licenses, job.constraint),
            *(job.cpus, job.mem_mib, job.time_limit_min, job.time_min_min, array_id, job.requeue),
            *(request.gpus, request.model, request.gres, request.nodes, request.exclude),
            *(request.node_count, job.partition),
        )
    )


@dataclass(slots=True, eq=False)
class Waiter:
    job: Job
    request: Request
    terms: str = field(init=False)
    priority: int = field(init=False)  # what it would have, had it not been parked
    setbacks: int = 0
    recalls: int = 0
    ran_s: int = 0
    since_s: float | None = None  # when it became ready
    tried_s: float = -math.inf
    refusal: Wait | None = None  # at that try

    def __post_init__(self) -> None:
        self.update(self.job, self.request)

    def update(self, job: Job, request: Request) -> None:
        self.job, self.request, self.priority = job, request, job.priority
        self.terms = terms_of(job, request)

    @property
    def rank(self) -> Rank:
        """Slurm starts the highest first."""
        return self.job.tier, self.priority, -self.job.array_id

    def end_s(self, start_s: float) -> float:
        return start_s + 60 * (self.job.time_limit_min or math.inf)
