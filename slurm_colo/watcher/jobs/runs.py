"""A job as the history stores it."""

from slurm_colo.model import SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING, Run, Sharing
from slurm_colo.slurm.request import Request
from slurm_colo.watcher.jobs.job import NodeJob


def run_of(job: NodeJob, node: str, until_s: float) -> Run | None:
    record = job.record
    if record.usage.key is None:
        return None
    return Run(
        run_id=f"{node}-{record.slurm.raw_id}-{record.usage.started_s:.0f}",
        key=record.usage.key,
        started_s=record.usage.started_s,
        duration_s=job.ran_s(until_s),
        interval_s=record.usage.recording.interval_s,
        util_pct=list(record.usage.recording.util_pct),
        peak_mem_mib=record.usage.recording.peak_mem_mib,
        job_id=record.slurm.job_id,
        submitted_s=record.slurm.submit_s,
        gpus=len(record.gpus),
        out_of_memory_mib=record.ending.out_of_memory_mib,
        sharing=_sharing(job, record.request, job.ran_s(until_s)) if record.request else None,
    )


def _sharing(job: NodeJob, request: Request, ran_s: float) -> Sharing:
    record, company, departure = job.record, job.record.usage.company, job.record.ending.departure
    left = departure if departure and departure.done else None
    # Beside an SLO a job accepts more unless it said otherwise, and a server has no pace.
    accepted = SLOWDOWN_BESIDE_INFERENCE if company.served else SLOWDOWN_BESIDE_TRAINING
    return Sharing(
        placed_s=binding.bound_s if (binding := record.slurm.binding) else 0,
        resumes=bool(left and left.resumes),
        neighbours=list(company.neighbours),
        shared_s=min(company.shared_s, ran_s),
        used_gpu_s=max(ran_s * len(record.gpus) - company.others_gpu_s, 0),
        paused_s=record.delay.time_held.held_s,
        slowed_s=company.slowed_s,
        slowdown=None if job.serves else request.options.slowdown or accepted,
        reserved_mib=job.borrowed_mib or job.reserved_mib,
        borrowed=job.borrows,
        billed_pct=(binding.billed_pct or binding.shards) if binding else 100,
        slo=str(request.options.slo) if request.options.slo else None,
        requeued=left.why if left else None,
        cause=left.cause if left else None,
        failed=record.ending.starved and not left,
        latencies=list(record.usage.latencies),
        swaps=record.swap.swaps,
        swapped_s=record.swap.swapped_s,
        swap_wait_s=record.swap.wait_s,
        # A process without the preload may die before any sample has seen it.
        swappable=False if record.ending.starved and record.swap.host_mib else record.swap.able,
    )
