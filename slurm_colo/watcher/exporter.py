"""The watcher's metrics: each GPU of its node, and each job on them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress

from prometheus_client import Metric

from slurm_colo.config.export import ExportSettings
from slurm_colo.daemon.prometheus import Labels, gauge, serving
from slurm_colo.model import ColoError, SloStatus, printable
from slurm_colo.rpc.messages import GpuStatus, JobStatus

_MIB = 2**20
_ASK_AGAIN_S = 600.0
_ASK_SOON_S = 30.0
_NAME_LENGTH = 64
_SWAPPING: list[tuple[str, str, Callable[[JobStatus], float]]] = [
    ("memory_swapped_bytes", "GPU memory that is on the host.", lambda j: j.swapped_mib * _MIB),
    ("swaps", "How often it was swapped out.", lambda job: job.swaps),
    ("swapped_seconds", "For how long in all.", lambda job: job.swapped_s),
    ("swap_wait_seconds", "How long it has waited for GPU memory.", lambda job: job.swap_wait_s),
]


@asynccontextmanager
async def exporting(
    settings: ExportSettings,
    node: str,
    gpus: Callable[[], list[GpuStatus]],
    hides_jobs: Callable[[], bool],
) -> AsyncIterator[None]:
    """`gpus` is called in the loop. `hides_jobs` asks Slurm, so it is called in a thread."""
    show_jobs = settings.job_series == "always"

    async def follow_slurm() -> None:
        nonlocal show_jobs
        while settings.enabled and settings.job_series == "auto":
            rest_s = _ASK_SOON_S
            with suppress(ColoError):
                show_jobs, rest_s = not await asyncio.to_thread(hides_jobs), _ASK_AGAIN_S
            await asyncio.sleep(rest_s)

    def collect() -> Iterator[Metric]:
        now: list[tuple[Labels, GpuStatus]] = [
            ({"node": node, "gpu": str(gpu.index)}, gpu) for gpu in gpus()
        ]
        yield from _gpu_metrics(now)
        if show_jobs:
            yield from _job_metrics(
                [(_job_labels(at, job), job) for at, gpu in now for job in gpu.jobs]
            )

    follower = asyncio.create_task(follow_slurm())
    try:
        async with serving(settings, settings.watcher_port, f"watcher-{node}", collect):
            yield
    finally:
        follower.cancel()


def _gpu_metrics(gpus: list[tuple[Labels, GpuStatus]]) -> Iterator[Metric]:
    """These name no job and no user, and are enough for the alerts."""

    def each(name: str, meaning: str, read: Callable[[GpuStatus], float | None]) -> Metric:
        return gauge(f"colo_gpu_{name}", meaning, ((at, read(gpu)) for at, gpu in gpus))

    yield gauge(
        "colo_gpu_info",
        "The GPU's UUID and model.",
        (({**at, "uuid": gpu.uuid, "model": gpu.model}, 1) for at, gpu in gpus),
    )
    yield each("problem", "1 if NVML or MPS has a fault.", lambda gpu: gpu.problem is not None)
    yield each("utilization_ratio", "Share of time with a kernel.", lambda g: _ratio(g.util_pct))
    yield each("memory_used_bytes", "Memory in use.", lambda gpu: _bytes(gpu.memory_mib))
    yield each("memory_total_bytes", "Memory for jobs.", lambda gpu: _bytes(gpu.total_mib))
    yield each("jobs", "Jobs on the GPU.", lambda gpu: len(gpu.jobs))
    yield each(
        "paused_ratio",
        "Share of the last half minute for which its most paused job was paused.",
        lambda gpu: _ratio(max((job.paused_pct for job in gpu.jobs), default=None)),
    )
    yield each(
        "slo_latency_ratio",
        "Latency over target, for the SLO on it that stands worst.",
        lambda gpu: max(
            (slo.latency_ms / slo.target_ms for slo in _slos(gpu) if slo.latency_ms is not None),
            default=None,
        ),
    )
    states = [(at, [slo.state for slo in _slos(gpu)]) for at, gpu in gpus]
    yield gauge(
        "colo_gpu_slos",
        "SLOs on the GPU in each state.",
        (({**at, "state": s}, found.count(s)) for at, found in states for s in sorted(set(found))),
    )


def _job_metrics(jobs: list[tuple[Labels, JobStatus]]) -> Iterator[Metric]:
    def each(name: str, meaning: str, read: Callable[[JobStatus], float | None]) -> Metric:
        return gauge(f"colo_job_{name}", meaning, ((at, read(job)) for at, job in jobs))

    yield each("utilization_ratio", "Its own utilization.", lambda job: _ratio(job.util_pct))
    yield each("memory_used_bytes", "GPU memory in use.", lambda job: _bytes(job.memory_mib))
    yield each("memory_reserved_bytes", "GPU memory reserved.", lambda j: _bytes(j.reserved_mib))
    yield each("threads_ratio", "Its MPS thread limit.", lambda job: _ratio(job.threads_pct))
    yield each("paused_ratio", "Share of the last half minute.", lambda j: _ratio(j.paused_pct))
    swapping = [(at, job) for at, job in jobs if job.swappable or job.swaps]
    for name, meaning, read in _SWAPPING if swapping else ():
        yield gauge(f"colo_job_{name}", meaning, ((at, read(job)) for at, job in swapping))
    slos = [({**at, "slo": job.slo.target}, job.slo) for at, job in jobs if job.slo]
    yield gauge(
        "colo_job_slo_target_seconds",
        "The SLO's target.",
        ((at, slo.target_ms / 1000) for at, slo in slos),
    )
    yield gauge(
        "colo_job_slo_latency_seconds",
        "The SLO's statistic over recent requests.",
        ((at, slo.latency_ms / 1000) for at, slo in slos if slo.latency_ms is not None),
    )


def _job_labels(gpu: Labels, job: JobStatus) -> Labels:
    name = printable(job.name[:_NAME_LENGTH])  # Prometheus keeps the label `job` for itself
    return {**gpu, "job_id": job.job_id, "user": job.user, "job_name": name, "role": job.role}


def _slos(gpu: GpuStatus) -> list[SloStatus]:
    return [job.slo for job in gpu.jobs if job.slo]


def _ratio(pct: float | None) -> float | None:
    return None if pct is None else pct / 100


def _bytes(mib: int | None) -> int | None:
    return None if mib is None else mib * _MIB
