"""Tickets: jobs of ours that queue for whole GPUs on behalf of parked jobs, on mixed nodes."""

import os
from typing import NamedTuple

from slurm_colo.slurm.records import Gpu, Job

PREFIX = "colo-ticket:"  # of their names, as in colo_mixed.lua
MARK = "colo-ticket/1"  # their AdminComment, which colo_submit.lua writes


def is_ticket(job: Job) -> bool:
    """Any user can give a job such a name, but not this comment, nor the dispatcher's uid."""
    ours = job.comment == MARK or (job.uid == os.geteuid() and not job.comment)
    return ours and job.name.startswith(PREFIX)


class Ticket(NamedTuple):
    job: Job
    won: tuple[Gpu, ...] = ()  # once it runs

    @property
    def stands_for(self) -> str:
        """The parked job's id."""
        return self.job.name.split(":")[1]
