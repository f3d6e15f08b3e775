"""How much of a GPU's reading is one job's own. What cannot be told apart is None."""

from collections.abc import Collection, Sequence

from slurm_colo.gpu.nvml import Reading
from slurm_colo.history.series import known_mean
from slurm_colo.model import QUIET_PCT

_NOISE_MIB = 512  # MPS servers take some


def utilization(readings: Sequence[Reading], pids: Collection[int], *, alone: bool) -> float | None:
    """The mean over the job's GPUs. NVML counts all of an MPS server's clients as the server."""
    if alone:
        return known_mean(reading.util_pct for reading in readings)
    own = [util for r in readings for pid, util in r.process_util_pct.items() if pid in pids]
    if own:
        return min(100.0, sum(own) / len(readings))
    if memory_mib(readings, pids, alone=False) == 0:
        return 0.0
    total = known_mean(reading.util_pct for reading in readings)
    return total if total is not None and total <= QUIET_PCT else None


def memory_mib(readings: Sequence[Reading], pids: Collection[int], *, alone: bool) -> int | None:
    """The most that the job holds on any one of its GPUs."""
    sizes = []
    for reading in readings:
        own = [mib for pid, mib in reading.process_mib.items() if pid in pids]
        if own and None not in own:
            sizes.append(sum(mib or 0 for mib in own))
        elif alone and reading.process_mib and reading.memory_mib is not None:
            sizes.append(reading.memory_mib)  # such as a process that Slurm has lost sight of
        elif (
            not own
            and reading.memory_mib is not None
            and not stray_mib(reading, reading.process_mib)
        ):
            sizes.append(0)  # all that is in use is known to be others'
    return max(sizes, default=None)


def stray_mib(reading: Reading, pids: Collection[int]) -> int:
    """Memory that is known not to be these processes'. NVML may not list whose it is."""
    own = [mib for pid, mib in reading.process_mib.items() if pid in pids]
    stray = 0 if None in own else (reading.memory_mib or 0) - sum(filter(None, own))
    return stray if stray >= _NOISE_MIB else 0
