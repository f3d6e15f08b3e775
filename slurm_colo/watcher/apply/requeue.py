"""Running a job again that sharing has set back: one that is evicted, or ran out of memory."""

import time
from contextlib import suppress

from msgspec.structs import replace

from slurm_colo.model import ColoError
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.request import with_binding
from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob

FAILED_BY_ITSELF = ("NonZeroExitCode", "RaisedSignal", "JobLaunchFailure")


def after_failure(job: NodeJob, cluster: Cluster, why: str) -> bool:
    """Call it in the epilog, so that no dependent job sees the failure. Says whether it did."""
    with suppress(ColoError):
        listed = cluster.job(job.record.slurm.raw_id)
        if listed and listed.reason.startswith(FAILED_BY_ITSELF):
            requeue(job, cluster, why, False)
            return True
    return False


def after_eviction(job: NodeJob, cluster: Cluster, why: str) -> None:
    """For a job that left on its warning while no watcher was there to requeue it."""
    listed = cluster.job(job.record.slurm.raw_id)  # if slurmctld is away, this is called again
    if not listed or listed.binding != job.record.slurm.binding:
        return
    if listed.state == "COMPLETED" or listed.reason.startswith(FAILED_BY_ITSELF):
        with suppress(ColoError):
            requeue(job, cluster, why, False)


def requeue(job: NodeJob, cluster: Cluster, why: str, requeued: bool) -> None:
    """`requeued`: it has done so itself, as submitit does on its signal."""
    listed, binding = job.record.slurm, job.record.slurm.binding
    assert binding
    now_s, recalled = int(time.time()), job.record.recalled
    again = replace(
        binding,
        why=why,
        bound_s=now_s,
        setbacks=binding.setbacks + (not recalled),
        recalls=binding.recalls + recalled,
        ran_s=binding.ran_s + (now_s - binding.bound_s if job.lease_s else 0),
    )
    joblog.append(listed, f"{why}, so it is requeued")
    joblog.keep(listed, again.restarts)
    cluster.requeue(listed, with_binding(listed.comment, again), requeued=requeued)
    job.record.requeued = why
