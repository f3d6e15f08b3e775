"""Tickets: jobs of ours that queue for whole GPUs on behalf of parked jobs, on mixed nodes."""

from typing import NamedTuple

from slurm_colo.slurm.records import Gpu, Job

PREFIX = "colo-ticket:"  # of their names, as in colo_mixed.lua


def is_ticket(job: Job) -> bool:
    """Of the pool's jobs, whatever their names, those of users have a request in AdminComment."""
    return job.name.startswith(PREFIX) and "colo/" not in job.comment


class Ticket(NamedTuple):
    job: Job
    won: tuple[Gpu, ...] = ()  # once it runs

    @property
    def stands_for(self) -> str:
        """The parked job's id."""
        return self.job.name.split(":")[1]
