"""How much of a GPU's reading is one job's own. What cannot be told apart is None."""

import math
from collections.abc import Collection, Sequence

from slurm_colo.gpu.nvml import Reading
from slurm_colo.guard.loads import WINDOW_S
from slurm_colo.history.series import known_mean
from slurm_colo.model import QUIET_PCT

_NOISE_MIB = 512  # MPS servers take some


class Occupants:
    """The jobs on one GPU."""

    def __init__(self) -> None:
        self.present: set[int] = set()
        self.left_s = math.inf  # when a job was last seen to leave, or we first looked

    def see(self, present: set[int], now_s: float) -> None:
        if self.present - present or self.left_s > now_s:
            self.left_s = now_s
        self.present = present

    def is_only(self, job: int, now_s: float) -> bool:
        """Whether a reading made now can hold no other job's work."""
        return self.present == {job} and now_s - self.left_s >= WINDOW_S


def share_pct(readings: Sequence[Reading], pids: Collection[int], *, alone: bool) -> float | None:
    """What the job got of its GPUs' time. `pids` includes its MPS server, if it has its own."""
    if alone:
        return known_mean(reading.util_pct for reading in readings)
    own = [util for r in readings for pid, util in r.process_util_pct.items() if pid in pids]
    if own:
        return min(100.0, sum(own) / len(readings))
    if {memory_mib(reading, pids, alone=False) for reading in readings} == {0}:
        return 0.0
    rest = known_mean(
        None if r.util_pct is None else max(r.util_pct - sum(r.process_util_pct.values()), 0)
        for r in readings
    )
    return rest if rest is not None and rest <= QUIET_PCT else None


def memory_mib(reading: Reading, pids: Collection[int], *, alone: bool) -> int | None:
    own = [mib for pid, mib in reading.process_mib.items() if pid in pids]
    unlisted_mib = stray_mib(reading, reading.process_mib)
    if own and None not in own:
        # A process's figure leaves out managed memory, which the GPU's figure includes.
        return sum(mib or 0 for mib in own) + unlisted_mib * alone
    if alone and reading.process_mib and reading.memory_mib is not None:
        return reading.memory_mib  # such as a process that Slurm has lost sight of
    return 0 if not (own or unlisted_mib or reading.memory_mib is None) else None


def stray_mib(reading: Reading, pids: Collection[int]) -> int:
    """Memory that is known not to be these processes'. NVML may not list whose it is."""
    own = [mib for pid, mib in reading.process_mib.items() if pid in pids]
    stray = 0 if None in own else (reading.memory_mib or 0) - sum(filter(None, own))
    return stray if stray >= _NOISE_MIB else 0
