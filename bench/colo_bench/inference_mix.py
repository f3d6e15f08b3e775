"""GPUColo's cluster experiment: three inference jobs to one training job, with a surge."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from colo_bench.placement import GPU_MEM_MIB, Row
from slurm_colo.admin.selftest.load import poisson
from slurm_colo.config import PlacementSettings
from slurm_colo.model import Options, Role, Slo
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.serving import Server, simulate
from slurm_colo.plan.workload import Job, Program, Request, Service, Trace, Workload

_TRAINING_JOBS = 400
_SERVICES = Service(20, 5), Service(40, 5), Service(40, 7.5)  # loads of 10, 20 and 30%
_MEMORY_MIB = 16 * 1024
_LONG_S = 3600


def _slo(service: Service, factor: float, percentile: float | None) -> Slo:
    server = Server(None, service.service_ms, poisson(service.rate_per_s, _LONG_S, seed=100))
    return Slo(factor * simulate([server], [], _LONG_S)[0].latency_ms(percentile), percentile)


def mix(workload: Workload, slo_factor: float, percentile: float | None = 99) -> Workload:
    """The workload's first training jobs, and servers that last as long as such jobs do.

    Servers arrive three times as often as they do, and six times in the middle third.
    """
    random, training = np.random.default_rng(0), workload.jobs[:_TRAINING_JOBS]
    first_s, span_s = training[0].request.submit_s, np.ptp([j.request.submit_s for j in training])
    shares = [*random.random(3 * len(training)), *random.uniform(1 / 3, 2 / 3, len(training))]
    slos = {service: _slo(service, slo_factor, percentile) for service in _SERVICES}
    jobs, history = list(training), list(workload.history)
    history += [(Program(repr(s)), Trace(np.full(240, s.load))) for s in _SERVICES]
    for number, share in enumerate(shares):
        service = _SERVICES[random.integers(len(_SERVICES))]
        steps = training[random.integers(len(training))].trace.load.size
        options = Options(Role.INFER, _MEMORY_MIB, slo=slos[service])
        name = f"server{number}"  # each has its own user too
        request = Request(name, Program(repr(service)), first_s + share * span_s, 1, options, name)
        jobs.append(Job(request, Trace(np.full(steps, service.load)), service))
    return replace(workload, jobs=sorted(jobs, key=lambda j: j.request.submit_s), history=history)


def inference(workload: Workload) -> Iterator[Row]:
    cluster = Cluster(GPU_MEM_MIB, requeue_pct=100)
    for percentile, factor in (99, 1.5), (99, 3.0), (None, 1.5), (None, 3.0):
        jobs = mix(workload, factor, percentile)
        each = replay(jobs, PlacementSettings("exclusive"), cluster)
        for limit_pct in None, 1:
            outcome = replay(jobs, PlacementSettings(inference_load_pct=limit_pct), cluster)
            assert outcome.serving
            yield {
                "slo": Slo(1, percentile).statistic,
                "slo_factor": factor,
                "inference_load_pct": limit_pct or "default",
                "peak_gpus": outcome.peak_gpus,
                "a_gpu_each": each.peak_gpus,
                "gpus_saved_pct": 100 * (1 - outcome.peak_gpus / each.peak_gpus),
                "gpu_hours_saved_pct": 100 * (1 - outcome.gpu_hours / each.gpu_hours),
                "violations_pct": outcome.serving.violations_pct,
                "moved_pct": outcome.serving.moved_pct,
                "late_pct": outcome.late_pct,
            }
