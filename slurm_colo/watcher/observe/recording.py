"""A job's readings, folded into the samples of its run."""

from msgspec import Struct

from slurm_colo.history.series import MAX_SAMPLES, known_mean, shorten
from slurm_colo.model import QUIET_PCT


class Recording(Struct):
    interval_s: float
    util_pct: list[float | None] = []
    peak_mem_mib: int | None = None
    readings: list[float | None] = []  # of the sample in progress

    def add(self, elapsed_s: float, util_pct: float | None, memory_mib: int | None) -> bool:
        """Take a reading made `elapsed_s` into the job. True if it completed a sample."""
        if memory_mib is not None:
            self.peak_mem_mib = max(self.peak_mem_mib or 0, memory_mib)
        completed = False
        while elapsed_s >= (len(self.util_pct) + 1) * self.interval_s:
            completed = True
            mean = known_mean(self.readings)
            if None in self.readings and mean is not None and mean <= QUIET_PCT:
                mean = None  # while a job shares, only its idle moments may be known
            self.util_pct.append(None if mean is None else round(mean, 1))
            self.readings.clear()
            if len(self.util_pct) == MAX_SAMPLES:
                self.util_pct = shorten(self.util_pct, MAX_SAMPLES // 2)
                self.interval_s *= 2
        self.readings.append(util_pct)
        return completed
