"""Adding the time for which a job was held to its time limit."""

import dataclasses

from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.credit import credited_min, with_credit
from slurm_colo.slurm.records import Job
from slurm_colo.watcher.jobs.record import Record


def open_account(record: Record, most_pct: float) -> None:
    """What an earlier run was credited is still in the limit, and counts as paid ahead."""
    limit_min = record.slurm.time_limit_min or 0
    record.delay.time_held.credited_min = credited = _in_limit(record.slurm)
    most_min = int((limit_min - credited) * most_pct / 100)
    record.delay.most_credit_min = most_min if limit_min and most_pct else None


def extend(record: Record, minutes: int, cluster: Cluster) -> bool:
    """Blocks. False once the job, on all its nodes together, has had the most that it may."""
    own_min = record.delay.time_held.credited_min + minutes
    most_min = record.delay.most_credit_min or 0
    listed = cluster.job(record.slurm.raw_id) if own_min <= most_min else None
    if not listed or (all_min := _in_limit(listed) + minutes) > most_min:
        return False
    comment = with_credit(listed.comment, max(own_min, all_min))
    cluster.extend_time_limit(listed.job_id, minutes, comment)
    limit_min = (listed.time_limit_min or 0) + minutes
    record.slurm = dataclasses.replace(record.slurm, time_limit_min=limit_min)
    record.delay.time_held.credited_min = own_min
    return True


def _in_limit(job: Job) -> int:
    credited = credited_min(job.comment)
    return credited if credited < (job.time_limit_min or 0) else 0
