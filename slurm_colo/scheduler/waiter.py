"""A parked job, with what the scheduler remembers of it from cycle to cycle."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

from slurm_colo.placement.fairness import expected_s
from slurm_colo.scheduler.actions import Wait
from slurm_colo.slurm.ordinary_jobs import Rank
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request

_as_text = lru_cache(maxsize=4096)(repr)


def terms_of(job: Job, request: Request) -> str:
    """The same for jobs that Slurm would treat alike. It is text, since that hashes only once."""
    array_id = job.array_id if "_" in job.job_id else None
    return _as_text(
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
    rank: Rank = field(init=False)  # Slurm starts the highest first
    uid: int = field(init=False)  # this and the next two are read in every cycle
    all_gpus: int = field(init=False)
    expected_s: float = field(init=False)
    setbacks: int = 0
    recalls: int = 0
    ran_s: int = 0
    since_s: float | None = None  # when it became ready
    tried_s: float = -math.inf
    refusal: Wait | None = None  # at that try
    refused_as: object = None  # its GPUs and time limit, unless it has changed since

    def __post_init__(self) -> None:
        self.update(self.job, self.request)

    def update(self, job: Job, request: Request) -> None:
        self.job, self.request, self.terms = job, request, terms_of(job, request)
        self.rank, self.refused_as = (job.tier, job.priority, -job.array_id), None
        self.uid, self.all_gpus = job.uid, request.all_gpus
        self.expected_s = expected_s(job.time_limit_min)

    @property
    def priority(self) -> int:
        """What it would have, had it not been parked."""
        return self.rank[1]

    def end_s(self, start_s: float) -> float:
        return start_s + 60 * (self.job.time_limit_min or math.inf)
