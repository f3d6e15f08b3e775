"""CorrGPU's integer program: the fewest GPUs for jobs that are all known and start together."""

import itertools
from collections.abc import Sequence

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.model import ColoError
from slurm_colo.placement.candidates import Candidates
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.load_table import LoadTable

_TIME_LIMIT_S = 60
_STRICTLY = 1 - 1e-5  # "under q", by more than the solver's tolerance


def fewest_gpus(
    demands: Sequence[Demand], gpu_mem_mib: int, settings: PlacementSettings
) -> list[int]:
    """Each job's GPU, such that memory fits and no pair's correlation exceeds alpha.

    With `settings.mean_test` the means on a shared GPU must also sum to under q.
    """
    try:
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array, eye, kron
    except ImportError as error:
        raise ColoError(
            "the integer program needs SciPy; install the solver extra: pip install '.[solver]'"
        ) from error

    # x[g, j] = 1 puts job j on GPU g. A GPU is named after its first job, so x[g, g] says whether
    # it is in use. That leaves no equal solutions that differ only in the GPUs' numbers.
    count = len(demands)
    in_use = np.eye(count).ravel()
    opened = csr_array(kron(eye(count), np.ones((1, count))).multiply(in_use))
    sizes = [[(each.memory_mib or gpu_mem_mib) / gpu_mem_mib for each in demands]]
    if settings.mean_test:
        sizes.append([each.load.mean * 100 / settings.q_pct / _STRICTLY for each in demands])
    # Each of these rows, summed over a GPU's jobs, may reach 1 if the GPU is in use.
    rows = [*np.clip(sizes, 1e-4, 1), *_conflicts(demands, settings.alpha)]
    within = kron(eye(count), csr_array(np.array(rows))) - kron(opened, np.ones((len(rows), 1)))
    result = milp(
        in_use,
        integrality=np.ones(count * count),
        bounds=Bounds(0, np.triu(np.ones((count, count))).ravel()),
        constraints=[
            LinearConstraint(kron(np.ones((1, count)), eye(count)), 1, 1),
            LinearConstraint(within, ub=0),
        ],
        options={"time_limit": _TIME_LIMIT_S},
    )
    if not result.success:
        raise ColoError(f"no optimum for {count} jobs in {_TIME_LIMIT_S} s; try fewer")
    return [int(gpu) for gpu in result.x.reshape(count, count).argmax(axis=0)]


def _conflicts(demands: Sequence[Demand], alpha: float) -> list[list[bool]]:
    """For each pair that may not share, a row that marks the two."""
    count, tenants = len(demands), LoadTable(min_run_s=0)
    for gpu, demand in enumerate(demands):
        tenants.add(gpu, demand)
    alone = Candidates.of(tenants, np.ones(count, bool), np.zeros(count))
    correlation = [alone.correlation(each.load) for each in demands]
    return [
        [job in (i, j) for job in range(count)]
        for i, j in itertools.combinations(range(count), 2)
        if correlation[j][i] > alpha
    ]
