"""Servers are never paused. So if one keeps another from its SLO, the latest to come leaves."""

from collections.abc import Iterator, Sequence

from slurm_colo.guard.actions import Evict
from slurm_colo.guard.snapshot import JobView, Phase
from slurm_colo.model import Cause


def part(jobs: Sequence[JobView], patience_s: float) -> Iterator[Evict]:
    servers = sorted((job for job in jobs if job.serves), key=lambda j: (j.began_s, j.job_id))
    if any(job.phase is Phase.LEAVING for job in servers):
        return
    for slo in (job.slo for job in servers if job.slo and job.slo.missed_s >= patience_s):
        # An SLO that is out of reach alone must move nobody. On a mere suspicion, a job moves once.
        suspected = slo.meets_alone is None and slo.ever_on_time
        movable = [
            job
            for job in servers[1:]
            if job.evictable and (slo.meets_alone or (suspected and not job.setbacks))
        ]
        if movable:
            why = "an SLO on its GPU stayed missed after it joined another server"
            yield Evict(movable[-1].job_id, Cause.SLO, why)
            return
