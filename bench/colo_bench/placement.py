"""What `colo bench placement` measures. Each function yields the rows of one table."""

import resource
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from colo_bench.mixes import remix
from colo_bench.optimal import fewest_gpus
from slurm_colo.config import PlacementSettings
from slurm_colo.config.placement import POLICY_NAMES
from slurm_colo.model import Options
from slurm_colo.placement import Demand, Fleet
from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.profile import Digest, combine, summarize
from slurm_colo.plan import interference
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.workload import Job, Program, Request, Trace, Workload

Row = dict[str, str | int | float]

GPU_MEM_MIB = 80 * 1024
_CLUSTER = Cluster(GPU_MEM_MIB)
_SETTINGS = {name: PlacementSettings(name) for name in POLICY_NAMES} | {
    "corrgpu without q": PlacementSettings("corrgpu", mean_test=False)
}


def synthetic(jobs: int = 5000) -> Workload:
    """For timing without data: 40 programs, half of them steady and busy, half bursty and light."""
    random = np.random.default_rng(0)
    pool: list[Job] = []
    history = []
    for number in range(40):
        program = Program(f"program{number}")
        options = Options(mem_mib=int(random.integers(4, 60)) * 1024)
        for run in range(6):
            noise = random.random(int(random.integers(40, 600)))
            trace = Trace(0.8 + 0.2 * noise if number % 2 else 0.02 + 0.9 * (noise < number / 200))
            if run:
                pool.append(Job(Request("", program, 60.0 * len(pool), 1, options), trace))
            else:
                history.append((program, trace))
    return remix(Workload(15.0, pool, history), seed=0, jobs=jobs)


def policies(workload: Workload) -> Iterator[Row]:
    for name, settings in _SETTINGS.items():
        yield {"policy": name} | _score(workload, settings, _CLUSTER)


def guards(workload: Workload) -> Iterator[Row]:
    """The same replay with one kind assumption taken away at a time."""
    for name, cluster in {
        "Lucid median": replace(_CLUSTER, speed=interference.lucid_median),
        "Lucid lower quartile": replace(_CLUSTER, speed=interference.lucid_lower_quartile),
        "series shifted": replace(_CLUSTER, shift_seed=0),
    }.items():
        for policy, settings in _SETTINGS.items():
            yield {"guard": name, "policy": policy} | _score(workload, settings, cluster)
    for name, case, cluster in [
        ("history by name only", _by_name_only(workload), _CLUSTER),
        ("no history at first", replace(workload, history=[]), _CLUSTER),
    ]:
        for policy in "corrgpu", "joint":
            yield {"guard": name, "policy": policy} | _score(case, _SETTINGS[policy], cluster)


def mixes(workload: Workload) -> Iterator[Row]:
    """Fresh draws. The constants in `joint` were chosen on seeds under 100."""
    for seed, rate in enumerate([0.5, 0.75, 1, 1, 1, 1, 1.5, 2], start=100):
        mix = remix(workload, seed, rate=rate)
        for policy in "corrgpu", "joint":
            labels: Row = {"seed": seed, "rate": float(rate), "policy": policy}
            yield labels | _score(mix, _SETTINGS[policy], _CLUSTER)


def optimum(workload: Workload) -> Iterator[Row]:
    """GPUs for batches that start together, with every job's run known."""
    for count in 8, 16, 32:
        demands = _demands(remix(workload, seed=count, jobs=count))
        started = time.perf_counter()
        best = len(set(fewest_gpus(demands, GPU_MEM_MIB, _SETTINGS["corrgpu"])))
        row: Row = {"jobs": count, "optimum": best, "solve_s": time.perf_counter() - started}
        for policy in "corrgpu", "joint":
            fleet, used = Fleet([GPU_MEM_MIB] * count, _SETTINGS[policy]), set()
            for number, demand in enumerate(demands):
                gpu = fleet.decide(demand).gpu
                assert gpu is not None
                fleet.add(str(number), gpu, demand)
                used.add(gpu)
            row[policy] = len(used)
        yield row


def decisions(workload: Workload, gpus: int = 6500, count: int = 1000) -> Iterator[Row]:
    """Tenants are dealt at random, which leaves more GPUs to weigh than a policy would.

    New samples arrive before every decision, so that nothing is cached.
    """
    demands = _demands(remix(workload, seed=0, jobs=2 * gpus + count))
    node_of = np.arange(gpus) // 8
    for policy, ranks in [*((policy, 1) for policy in POLICY_NAMES), ("joint", 4)]:
        fleet = Fleet([GPU_MEM_MIB] * gpus, _SETTINGS[policy], shards=100)
        handles, loads = _deal(fleet, demands[count:])
        times_ms = []
        for demand in demands[:count]:
            fleet.advance(handles, loads, interval_s=1.0)
            started = time.perf_counter()
            fleet.decide_group(demand, ranks, None, node_of, links=lambda gpu: [gpu ^ 1])
            times_ms.append(1000 * (time.perf_counter() - started))
        p50_ms, p99_ms = np.percentile(times_ms, [50, 99]).tolist()
        yield {"policy": policy, "job_gpus": ranks, "p50_ms": p50_ms, "p99_ms": p99_ms}


def _deal(fleet: Fleet, demands: list[Demand]) -> tuple[Ints, Floats]:
    """Hand jobs round the GPUs, leaving out what does not fit. Returns handles and loads."""
    free_mib, handles, loads = [GPU_MEM_MIB] * len(fleet), [], []
    for number, demand in enumerate(demands):
        gpu, memory_mib = number % len(fleet), demand.memory_mib or GPU_MEM_MIB
        if memory_mib <= free_mib[gpu]:
            free_mib[gpu] -= memory_mib
            handles.append(fleet.add(str(number), gpu, demand))
            loads.append(demand.load.mean)
    return np.array(handles), np.array(loads)


def scale(workload: Workload, jobs: int = 100_000, gpus: int = 6500) -> Iterator[Row]:
    """Arrivals are sped up until the lower bound alone would fill `gpus`."""
    mix = remix(workload, seed=0, jobs=jobs)
    span_h = mix.jobs[-1].request.submit_s / 3600
    mix = remix(workload, seed=0, jobs=jobs, rate=gpus * span_h / mix.bound_gpu_hours(GPU_MEM_MIB))
    score = _score(mix, _SETTINGS["joint"], _CLUSTER)
    peak_rss_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    yield {"jobs": jobs, **score, "peak_rss_mib": peak_rss_mib}


def _score(workload: Workload, settings: PlacementSettings, cluster: Cluster) -> Row:
    started = time.perf_counter()
    outcome = replay(workload, settings, cluster)
    return {
        "gpu_hours": round(outcome.gpu_hours),
        "times_bound": outcome.gpu_hours / workload.bound_gpu_hours(GPU_MEM_MIB),
        "late_pct": outcome.late_pct,
        "peak_gpus": outcome.peak_gpus,
        "replay_s": time.perf_counter() - started,
    }


def _by_name_only(workload: Workload) -> Workload:
    jobs = [
        Job(replace(job.request, program=Program(job.request.program.name)), job.trace)
        for job in workload.jobs
    ]
    history = [(Program(program.name), trace) for program, trace in workload.history]
    return Workload(workload.step_s, jobs, history)


def _demands(workload: Workload) -> list[Demand]:
    """Each job's demand, with its own run for a profile."""
    step_s, profiles = workload.step_s, {}
    for trace in {job.trace for job in workload.jobs}:
        digest = Digest(trace.load.size * step_s, summarize(trace.load, step_s, 0), None, None)
        profiles[trace] = combine([digest])
    return [Demand.of(job.request.options, profiles[job.trace]) for job in workload.jobs]
