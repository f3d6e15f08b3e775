"""The node as the guard sees it."""

import time
from collections import defaultdict

from slurm_colo.guard import GpuView, JobView, NodeSnapshot, Phase, SloView, SwapView
from slurm_colo.guard.snapshot import share_of_slowdown
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.latencies import LatencyLog
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.sessions.manager import Sessions
from slurm_colo.watcher.sessions.mover import Amounts


def snapshot(
    jobs: Jobs, sampler: Sampler, sessions: Sessions, log: LatencyLog, swap_mib: float
) -> NodeSnapshot:
    now_s = time.monotonic()
    views: dict[str, list[JobView]] = defaultdict(list)
    sizes_mib = {}
    for job in jobs.jobs.values():
        if job.record.request and job.record.slurm.binding:
            seen = view(job, now_s, log.view(job), sessions.out_of_credit(job.raw_id))
            for gpu in job.record.gpus:
                here_mib = job.memory_by_gpu.get(gpu.uuid) or 0
                here = seen._replace(memory_mib=here_mib)
                views[gpu.uuid].append(_swapping(job, here, gpu.uuid, now_s) if swap_mib else here)
                sizes_mib[gpu.uuid] = gpu.total_mib
    util_pct = {uuid: reading.util_pct for uuid, reading in sampler.readings.items()}
    gpus = [
        GpuView(uuid, sizes_mib[uuid], util_pct.get(uuid), seen, sampler.stray_mib.get(uuid, 0))
        for uuid, seen in views.items()
    ]
    return NodeSnapshot(now_s, gpus, swap_mib)


def _swapping(job: NodeJob, seen: JobView, uuid: str, now_s: float) -> JobView:
    """Memory moves between samples, so it is the last residue plus what the job now has."""
    state = job.swap
    if not (job.waits or state.swapped_mib):
        return seen
    amounts = state.amounts.get(uuid, Amounts())
    if job.bare_s and job.swappable and not any(state.residue_mib.values()):
        amounts = amounts._replace(movable_mib=seen.memory_mib)  # it has yet to find a new watcher
    residue_mib = state.residue_mib.get(uuid, max(seen.memory_mib - amounts.movable_mib, 0))
    swap = SwapView(
        swapped_mib=amounts.swapped_mib,
        movable_mib=amounts.movable_mib * job.swappable,
        wanted_mib=amounts.wanted_mib,
        waiting_s=0 if state.waits_since_s is None else max(now_s - state.waits_since_s, 1e-3),
        idle_s=state.idle_s,
        after_s=job.record.swap.after_s,
        bursty=job.bursty,
        spills=job.swappable and state.spills,
        moving=state.moving == uuid,
        move_s=state.move_s,
        back_s=now_s - state.back_s,
    )
    memory_mib = residue_mib + amounts.movable_mib if job.waits else seen.memory_mib
    phase = Phase.RUNNING if seen.phase is Phase.STARTING and amounts.movable_mib else seen.phase
    return seen._replace(memory_mib=memory_mib, swap=swap, phase=phase)


def view(job: NodeJob, now_s: float, slo: SloView | None, out_of_credit: bool) -> JobView:
    record, request, binding = job.record, job.record.request, job.record.slurm.binding
    assert request and binding
    options, ran_s = request.options, job.ran_s(now_s)
    return JobView(
        job.raw_id,
        record.usage.began_s,
        job.phase,
        restartable=record.slurm.restartable,
        retries=not request.submitit,
        pausable=job.pausable,
        setbacks=binding.setbacks,
        peak_mib=record.usage.recording.peak_mem_mib or 0,
        reserved_mib=options.mem_mib or job.borrowed_mib or job.reserved_mib or 0,
        declared=options.mem_mib is not None,
        borrows=job.borrows,
        waits=job.waits,
        ran_out=job.ran_out,
        processes=len(job.gpu_pids),
        placed_load=job.placed_load,
        share=None if job.share_pct is None else job.share_pct / 100,
        load=job.util_pct / 100 if job.paced and job.util_pct is not None else None,
        slowdown=share_of_slowdown(options.slowdown, request.node_count),
        done_s=ran_s - record.delay.lost_s,
        lost_s=record.delay.lost_s,
        serves=job.serves,
        slo=slo,
        protected=job.protected,
        out_of_credit=out_of_credit,
        recalled=job.recalled,
    )
