"""The node's GPUs and jobs, as the dispatcher and Prometheus are told of them."""

from slurm_colo.rpc.messages import GpuStatus, JobStatus
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.sessions.manager import Sessions


def gpus(
    node_jobs: Jobs,
    sampler: Sampler,
    sessions: Sessions,
    *,
    usable: bool,
    preload: bool,
    swap_mib: int,
) -> list[GpuStatus]:
    """`usable`: nothing is wrong with the node as a whole. `preload`: new jobs get that."""
    limits = can_limit(node_jobs, preload=preload)
    numbered, found = node_jobs.gpus(), []
    for number, gpu in numbered.items():
        if not (reading := sampler.readings.get(gpu.uuid)):
            continue
        jobs = [job for job in node_jobs.jobs.values() if gpu.uuid in job.uuids]
        servers = {job.server for job in jobs}
        problem = reading.problem or (gpu.unfit if node_jobs.shares else None)
        found.append(
            GpuStatus(
                node=node_jobs.node,
                index=number,
                uuid=gpu.uuid,
                model=gpu.model,
                total_mib=gpu.total_mib,
                memory_mib=reading.memory_mib,
                stray_mib=sampler.stray_mib.get(gpu.uuid, 0),
                util_pct=reading.util_pct,
                links=[other for other, peer in numbered.items() if peer.index in gpu.links],
                usable=usable and not (problem or node_jobs.daemons.broken(gpu.uuid)),
                preload=preload,
                swap_mib=swap_mib,
                limits=limits,
                sharing=None if len(jobs) < 2 else "mps" if len(servers) == 1 else "time-sliced",
                problem=problem or node_jobs.daemons.problem(gpu.uuid),
                jobs=[_job(job, sessions) for job in jobs],
            )
        )
    return found


def can_limit(node_jobs: Jobs, *, preload: bool) -> bool:
    """Whether MPS or the preload holds the node's jobs, and would hold another."""
    if any(map(_has_lost_its_limits, node_jobs.jobs.values())):
        return False
    return preload or not node_jobs.shares or node_jobs.daemons.installed()


def _has_lost_its_limits(job: NodeJob) -> bool:
    record = job.record
    return bool(record.request and record.request.options.mps) and not (
        record.mps.attached or record.environment.preload
    )


def _job(job: NodeJob, sessions: Sessions) -> JobStatus:
    record, listed = job.record, job.record.slurm
    status = JobStatus(
        job_id=listed.job_id,
        uid=listed.uid,
        user=listed.user,
        name=listed.name,
        role=record.request.options.role.value if record.request else "whole",
        threads_pct=record.environment.threads_pct if record.mps.attached else 100,
        mps=record.mps.attached,
        preload=job.waits,
        reserved_mib=job.reserved_mib,
        borrowed_mib=job.borrowed_mib,
        memory_mib=job.memory_mib,
        util_pct=job.util_pct,
        paused_pct=round(sessions.paused_pct(listed.raw_id), 1),
        slo=sessions.slo(listed.raw_id),
        service=sessions.service(listed.raw_id),
        placement=listed.binding.why if listed.binding else None,
    )
    status.protected = job.protected
    status.holdable = not (job.notices_stops and status.role == "train")
    if record.swap.host_mib:
        state, swap = job.swap, record.swap
        status.swappable, status.dormant, status.bursty = job.swappable, job.dormant, job.bursty
        status.swapped_out, status.swapped_mib = bool(state.swapped_mib), round(state.swapped_mib)
        status.wanted_mib = round(max((e.wanted_mib for e in state.amounts.values()), default=0))
        status.residue_mib = round(max(state.residue_mib.values(), default=0))
        status.idle_s, status.swaps = round(state.idle_s, 1), swap.swaps
        status.swapped_s, status.swap_wait_s = round(swap.swapped_s, 1), round(swap.wait_s, 1)
    return status
