"""The node as the guard sees it."""

import time
from collections import defaultdict

from slurm_colo.guard import GpuView, JobView, NodeSnapshot, SloView
from slurm_colo.guard.snapshot import share_of_slowdown
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.latencies import LatencyLog
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.sessions.manager import Sessions


def snapshot(jobs: Jobs, sampler: Sampler, sessions: Sessions, log: LatencyLog) -> NodeSnapshot:
    now_s = time.monotonic()
    views: dict[str, list[JobView]] = defaultdict(list)
    sizes_mib = {}
    for job in jobs.jobs.values():
        if job.record.request and job.record.slurm.binding:
            seen = view(job, now_s, log.view(job), sessions.out_of_credit(job.raw_id))
            for gpu in job.record.gpus:
                here_mib = job.memory_by_gpu.get(gpu.uuid) or 0
                views[gpu.uuid].append(seen._replace(memory_mib=here_mib))
                sizes_mib[gpu.uuid] = gpu.total_mib
    util_pct = {uuid: reading.util_pct for uuid, reading in sampler.readings.items()}
    gpus = [GpuView(uuid, sizes_mib[uuid], util_pct.get(uuid), views[uuid]) for uuid in views]
    return NodeSnapshot(now_s, gpus)


def view(job: NodeJob, now_s: float, slo: SloView | None, out_of_credit: bool) -> JobView:
    record, request, binding = job.record, job.record.request, job.record.slurm.binding
    assert request and binding
    options, ran_s = request.options, job.ran_s(now_s)
    return JobView(
        job.raw_id,
        record.began_s,
        job.phase,
        restartable=record.slurm.restartable,
        retries=not request.submitit,
        pausable=job.pausable,
        setbacks=binding.setbacks,
        peak_mib=record.recording.peak_mem_mib or 0,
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
        done_s=ran_s - record.lost_s,
        lost_s=record.lost_s,
        serves=job.serves,
        slo=slo,
        protected=job.protected,
        out_of_credit=out_of_credit,
        recalled=job.recalled,
    )
