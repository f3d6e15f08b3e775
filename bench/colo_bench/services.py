"""Rarely used models, replayed: on how few GPUs they fit."""

from collections.abc import Iterator
from itertools import product
from typing import Literal, get_args

import numpy as np

from colo_bench.placement import GPU_MEM_MIB, Row
from slurm_colo.config import PlacementSettings
from slurm_colo.model import Options, Role
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.workload import Job, Program, Request, Trace, Workload

Known = Literal["size and load", "an earlier run", "size", "nothing"]

_SERVICES, _SIZE_MIB, _DECLARED_UTIL_PCT = 8, 18 * 1024, 1
_STEP_S, _DAY_STEPS, _APART_S = 60.0, 1440, 1800
_BURSTS, _BURST_STEPS, _BURST_LOAD = 4, (2, 10), 0.5
_LOADING_STEPS = 2
_SEEDS = range(10)
_SWAP_GIB = 0, 64, 66, 80, 160


def _day(random: np.random.Generator) -> Trace:
    """It loads its model, and is then asked in four bursts of 2 to 10 minutes."""
    load = np.zeros(_DAY_STEPS)
    load[:_LOADING_STEPS] = _BURST_LOAD
    for at in random.integers(_DAY_STEPS, size=_BURSTS):
        load[at : at + random.integers(*_BURST_STEPS, endpoint=True)] = _BURST_LOAD
    return Trace(load, np.full(_DAY_STEPS, float(_SIZE_MIB)))


def replayed(seed: int, known: Known, swap_gib: int) -> Outcome:
    """They come half an hour apart, to as many GPUs as it takes for none to wait in the queue."""
    random = np.random.default_rng(seed)
    util_pct = _DECLARED_UTIL_PCT if known == "size and load" else None
    declared = "size" in known  # --colo=infer needs --colo-mem, so the others are plain --colo
    options = Options(role=Role.INFER, mem_mib=_SIZE_MIB, util_pct=util_pct)
    options = options if declared else Options()
    jobs = [
        Job(Request(str(n), Program(f"model{n}"), n * _APART_S, 1, options), _day(random))
        for n in range(_SERVICES)
    ]
    history = [(job.request.program, _day(random)) for job in jobs if known == "an earlier run"]
    cluster = Cluster(
        GPU_MEM_MIB,
        memory="declared" if declared else "learned",
        preload=True,
        swap_mib=swap_gib * 1024,
    )
    return replay(Workload(_STEP_S, jobs, history), PlacementSettings(), cluster)


def services(_: Workload) -> Iterator[Row]:
    for known, swap_gib in product(get_args(Known), _SWAP_GIB):
        outcomes = [replayed(seed, known, swap_gib) for seed in _SEEDS]
        gpus = [each.peak_gpus for each in outcomes]
        yield {
            "known": known,
            "swap_gib": swap_gib,
            "fewest_gpus": min(gpus),
            "most_gpus": max(gpus),
            "seeds_on_one": gpus.count(1),
            "harmed_jobs": sum(int((e.failed | e.restarted | e.slowed).sum()) for e in outcomes),
        }
