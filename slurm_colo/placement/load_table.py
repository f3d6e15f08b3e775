"""The running jobs, a row for each on each of its GPUs, in columns that numpy can sum."""

from functools import lru_cache

import numpy as np

from slurm_colo.model import QUIET_PCT
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.profile import DAY_BINS, POINTS, WARMUP_S

QUANTILES = 8

_PRIOR_SAMPLES = 20  # a profile weighs as much as this many of the job's own samples
_GUESS_SAMPLES = 8  # with no profile, this many replace the guess entirely
_RANKS = (np.arange(QUANTILES) + 0.5) / QUANTILES
_UNKNOWN_DURATIONS_S = -3600 * np.log1p(-_RANKS)  # of an hour on average


@lru_cache(maxsize=1024)
def typical_durations_s(demand: Demand) -> Floats:
    """QUANTILES equally likely durations, shortest first."""
    if demand.durations_s is None:
        return _UNKNOWN_DURATIONS_S
    return np.sort(demand.durations_s)[(_RANKS * demand.durations_s.size).astype(np.intp)]


class LoadTable:
    """The public columns are estimates: a job's profile at first, then more and more itself."""

    gpu: Ints  # -1 in a free row
    ranks: Floats  # how many GPUs its job has
    inference: Mask
    has_slo: Mask
    holdable: Mask
    slowdown: Floats
    slowdown_beside_inference: Floats
    headroom: Floats  # a Headroom in each row
    elapsed_s: Floats
    first: Floats
    last: Floats
    step_s: Floats
    swing: Floats  # the profile's shape less its mean, and a last column of NaN for after its end
    daily: Floats
    durations_s: Floats
    # Valid after refresh()
    guessed: Floats  # how much of `mean` is only the assumption that an unknown job is fully busy
    mean: Floats
    variance: Floats
    doubt: Floats
    peak: Floats
    p80: Floats
    autocovariance: Floats
    remaining_s: Floats

    def __init__(self, min_run_s: float) -> None:
        self._unknown_warmup_s = min(WARMUP_S, min_run_s)
        self._free: list[int] = []
        self._stale = False
        self.gpu = np.zeros(0, np.intp)
        self.inference, self.has_slo, self.holdable, self._unknown = np.zeros((4, 0), bool)
        # A job's idle moments are known even while it shares. So after an unknown sample, they
        # count again only once a busy one has shown that it is measured.
        self._hidden = np.zeros(0, bool)
        self.slowdown, self.slowdown_beside_inference, self.elapsed_s = np.zeros((3, 0))
        self.ranks, self.first, self.last, self.step_s, self._warmup_s = np.zeros((5, 0))
        self.guessed, self.autocovariance, self.remaining_s = np.zeros((3, 0))
        self.mean, self.variance, self.doubt, self.peak, self.p80 = np.zeros((5, 0))
        self.swing, self.daily = np.zeros((0, POINTS + 1)), np.zeros((0, DAY_BINS))
        self.durations_s = np.zeros((0, QUANTILES))
        self.headroom = np.zeros((0, 2))
        self._prior = np.zeros((0, 5))
        self._count, self._sum, self._squares, self._jumps, self._highest = np.zeros((5, 0))

    def add(self, gpu: int, demand: Demand) -> int:
        if not self._free:
            self._grow()
        row, load = self._free.pop(), demand.load
        self.gpu[row], self._hidden[row] = gpu, False
        self.inference[row], self.has_slo[row] = demand.inference, demand.has_slo
        self.holdable[row], self.headroom[row] = demand.holdable, demand.headroom
        self.slowdown[row] = demand.slowdown_beside_training
        self.slowdown_beside_inference[row] = demand.slowdown_beside_inference
        self.guessed[row] = self._unknown[row] = not demand.load_known
        self._prior[row] = prior = load.mean, load.variance, load.doubt, load.peak, load.p80
        self.mean[row], self.variance[row], self.doubt[row], self.peak[row], self.p80[row] = prior
        self.first[row], self.last[row], self.step_s[row] = load.first, load.mean, load.step_s
        self._warmup_s[row] = load.warmup_s or self._unknown_warmup_s
        self.swing[row] = np.nan
        if load.shape is not None:
            self.swing[row, :POINTS] = load.shape - load.mean
        self.daily[row] = 0 if load.daily is None else load.daily
        self.durations_s[row] = durations_s = typical_durations_s(demand)
        self.remaining_s[row] = durations_s.sum() / QUANTILES
        self.elapsed_s[row] = self.autocovariance[row] = self._highest[row] = 0
        self._count[row] = self._sum[row] = self._squares[row] = self._jumps[row] = 0
        return row

    def remove(self, row: int) -> None:
        self.gpu[row] = -1
        self._free.append(row)

    def catch_up(self, row: int, samples: Floats, interval_s: float) -> None:
        """Take in all the samples so far of a tenant just added. NaN is unknown."""
        self._stale = True
        self.elapsed_s[row] = samples.size * interval_s
        stretch = np.isnan(samples).cumsum()
        seen = np.maximum.accumulate(stretch * (samples > QUIET_PCT / 100)) == stretch
        self._hidden[row] = not seen[-1:].all()
        warmup = int(self._warmup_s[row] / interval_s)
        steady = samples[warmup:][seen[warmup:]]
        if steady.size:
            jumps = np.diff(steady, prepend=self.last[row])
            self._count[row], self._sum[row] = steady.size, steady.sum()
            self._squares[row], self._jumps[row] = steady @ steady, jumps @ jumps
            self._highest[row], self.last[row] = steady.max(), steady[-1]

    def advance(self, rows: Ints, samples: Floats, interval_s: float) -> None:
        """Take in one more sample for each of `rows`."""
        self._stale = True
        self.elapsed_s[rows] = elapsed_s = self.elapsed_s[rows] + interval_s
        hidden = np.isnan(samples) | (self._hidden[rows] & (samples <= QUIET_PCT / 100))
        self._hidden[rows] = hidden
        steady = (elapsed_s > self._warmup_s[rows]) & ~hidden
        # Whole columns are quicker to work on than chosen rows. A zero changes none of them.
        rows, last = rows[steady], self.last.copy()
        counted, values = np.zeros(last.size), np.zeros(last.size)
        counted[rows] = 1
        values[rows] = self.last[rows] = samples[steady]
        self._count += counted
        self._sum += values
        self._squares += values * values
        self._jumps += np.square(self.last - last)
        np.maximum(self._highest, values, out=self._highest)

    def refresh(self) -> None:
        """Bring the estimates up to date with the samples."""
        if not self._stale:
            return
        self._stale = False
        count = np.maximum(self._count, 1)
        mean = self._sum / count
        variance = np.maximum(self._squares / count - mean * mean, 0)
        trust = self._count / np.where(
            self._unknown, np.maximum(count, _GUESS_SAMPLES), count + _PRIOR_SAMPLES
        )
        p80 = np.minimum(mean + 0.84 * np.sqrt(variance), self._highest)
        own = np.array([mean, variance, np.zeros_like(mean), self._highest, p80])
        blend = trust * own + (1 - trust) * self._prior.T
        self.mean, self.variance, self.doubt, peak, self.p80 = blend
        self.peak = np.maximum(peak, self._highest)
        self.guessed = self._unknown * (1 - trust)
        self.autocovariance = variance - self._jumps / (2 * count)
        self.remaining_s = self._expected_remaining_s()

    def _expected_remaining_s(self) -> Floats:
        """The mean over the earlier runs that lasted longer than this one has so far."""
        left_s = np.maximum(self.durations_s - self.elapsed_s[:, None], 0)
        ones = np.ones(QUANTILES)
        longer = np.sign(left_s) @ ones
        return np.where(longer, left_s @ ones / np.maximum(longer, 1), self.elapsed_s / 4)

    def _grow(self) -> None:
        size = len(self.gpu)
        more = max(size // 4, 16)
        for name, column in vars(self).items():
            if isinstance(column, np.ndarray):
                padding = np.zeros((more, *column.shape[1:]), column.dtype)
                setattr(self, name, np.concatenate([column, padding]))
        self.gpu[size:] = -1
        self._free = list(range(size + more - 1, size - 1, -1))
