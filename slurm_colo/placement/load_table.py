"""The running jobs, a row for each on each of its GPUs, in columns that numpy can sum."""

from functools import lru_cache

import numpy as np

from slurm_colo.model import QUIET_PCT
from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.demand import Demand
from slurm_colo.placement.profile import DAY_BINS, POINTS, WARMUP_S

QUANTILES = 8

_PRIOR_SAMPLES = 20  # a profile weighs as much as this many of the job's own samples
_GUESS_SAMPLES = 8  # with no profile, this many replace the guess entirely
_RANKS = [(rank + 0.5) / QUANTILES for rank in range(QUANTILES)]
_UNKNOWN_DURATIONS_S: Floats = -3600 * np.log1p(-np.array(_RANKS))  # of an hour on average
_ONES = np.ones(QUANTILES)


@lru_cache(maxsize=1024)
def typical_durations_s(demand: Demand) -> Floats:
    """QUANTILES equally likely durations, shortest first."""
    if demand.durations_s is None:
        return _UNKNOWN_DURATIONS_S
    ordered = sorted(demand.durations_s.tolist())
    return np.array([ordered[int(rank * len(ordered))] for rank in _RANKS])


class LoadTable:
    """The public columns are estimates: a job's profile at first, then more and more itself."""

    def __init__(self, min_run_s: float) -> None:
        self._unknown_warmup_s = min(WARMUP_S, min_run_s)
        self._free: list[int] = []
        self._stale = self._remaining_stale = False
        self.gpu = np.zeros(0, np.intp)  # -1 in a free row
        self._flags = np.zeros((4, 0), bool)
        self._numbers = np.zeros((29, 0))
        # The profile's shape less its mean, and a last column of NaN for after its end.
        self.swing = np.zeros((0, POINTS + 1))
        self.daily, self.durations_s = np.zeros((0, DAY_BINS)), np.zeros((0, QUANTILES))
        self._name_columns()

    def _name_columns(self) -> None:
        """They are views, so that a tenant is entered in one stroke. `add` has the same order."""
        # A job's idle moments are known even while it shares. So after an unknown sample it is
        # hidden: they count again only once a busy one has shown that it is measured.
        self.inference, self.has_slo, self.holdable, self._hidden = self._flags
        numbers = self._numbers
        self.slowdown, self.slowdown_beside_inference = numbers[:2]
        self.headroom = numbers[2:4].T  # a Headroom in each row
        self.first, self.last, self.step_s, self._warmup_s = numbers[4:8]
        self._prior, (self._prior_peak, self._prior_p80) = numbers[8:11], numbers[11:13]
        # Valid after refresh(). `guessed` is how much of `mean` is only the assumption that an
        # unknown job is fully busy.
        self._estimates = self.mean, self.variance, self.doubt = numbers[13:16]
        self.guessed, self._unknown, self._remaining_s = numbers[16:19]
        self.ranks = numbers[19]  # how many GPUs its job has
        self._own = numbers[20:22]  # the mean and the variance of its samples
        self.elapsed_s, self._count, self._sum, self._squares = numbers[22:26]
        self._jumps, self._highest, self._trust = numbers[26:]

    def add(self, gpu: int, demand: Demand) -> int:
        if not self._free:
            self._grow()
        row, load, unknown = self._free.pop(), demand.load, not demand.load_known
        self.gpu[row] = gpu
        self._flags[:, row] = demand.inference, demand.has_slo, demand.holdable, False
        self.durations_s[row] = durations_s = typical_durations_s(demand)
        self._numbers[:, row] = (
            *(demand.slowdown_beside_training, demand.slowdown_beside_inference, *demand.headroom),
            *(load.first, load.mean, load.step_s, load.warmup_s or self._unknown_warmup_s),
            *(prior := (load.mean, load.variance, load.doubt)),
            *(load.peak, load.p80, *prior, unknown, unknown, sum(durations_s.tolist()) / QUANTILES),
            *(1.0, *(0.0,) * 9),
        )
        self.swing[row] = np.nan
        if load.shape is not None:
            self.swing[row, :POINTS] = load.shape - load.mean
        self.daily[row] = 0 if load.daily is None else load.daily
        return row

    def remove(self, row: int) -> None:
        self.gpu[row] = -1
        self._free.append(row)

    @property
    def peak(self) -> Floats:
        highest: Floats = self._highest
        return np.maximum(self._blend(highest, self._prior_peak), highest)

    @property
    def p80(self) -> Floats:
        mean, variance = self._own
        own = np.minimum(mean + 0.84 * np.sqrt(variance), self._highest)
        return self._blend(own, self._prior_p80)

    @property
    def autocovariance(self) -> Floats:
        result: Floats = self._own[1] - self._jumps / (2 * np.maximum(self._count, 1))
        return result

    @property
    def remaining_s(self) -> Floats:
        """The mean over the earlier runs that lasted longer than this one has so far."""
        if self._remaining_stale:
            self._remaining_stale, elapsed_s = False, self.elapsed_s
            left_s = np.maximum(self.durations_s - elapsed_s[:, None], 0)
            longer = np.sign(left_s) @ _ONES
            mean_s = left_s @ _ONES / np.maximum(longer, 1)
            self._remaining_s[:] = np.where(longer, mean_s, elapsed_s / 4)
        remaining_s: Floats = self._remaining_s
        return remaining_s

    def catch_up(self, row: int, samples: Floats, interval_s: float) -> None:
        """Take in all the samples so far of a tenant just added. NaN is unknown."""
        self._stale = self._remaining_stale = True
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
        self._stale = self._remaining_stale = True
        self.elapsed_s[rows] += interval_s
        # Whole columns are quicker to work on than chosen rows. A zero changes none of them.
        values, sampled = np.zeros(self.gpu.size), np.zeros(self.gpu.size, bool)
        values[rows], sampled[rows] = samples, True
        self._hidden &= ~(values > QUIET_PCT / 100)
        self._hidden |= np.isnan(values)
        steady = (sampled > self._hidden) & (self.elapsed_s > self._warmup_s)
        last = np.where(steady, values, self.last)
        values = last * steady
        self._count += steady
        self._sum += values
        self._squares += values * values
        self._jumps += np.square(last - self.last)
        self.last[:] = last
        np.maximum(self._highest, values, out=self._highest)

    def refresh(self) -> None:
        """Bring the estimates up to date with the samples."""
        if not self._stale:
            return
        self._stale = False
        count, (mean, variance) = np.maximum(self._count, 1), self._own
        np.divide(self._sum, count, out=mean)
        np.maximum(self._squares / count - mean * mean, 0, out=variance)
        self._trust[:] = self._count / np.where(
            self._unknown, np.maximum(count, _GUESS_SAMPLES), count + _PRIOR_SAMPLES
        )
        doubted = 1 - self._trust
        np.multiply(doubted, self._prior, out=self._estimates)
        self._estimates[:2] += self._trust * self._own
        np.multiply(doubted, self._unknown, out=self.guessed)

    def _blend(self, own: Floats, prior: Floats) -> Floats:
        blend: Floats = self._trust * own + (1 - self._trust) * prior
        return blend

    def _grow(self) -> None:
        size = len(self.gpu)
        more = max(size // 4, 16)
        self.gpu = np.append(self.gpu, np.full(more, -1))
        self._flags = np.pad(self._flags, ((0, 0), (0, more)))
        self._numbers = np.pad(self._numbers, ((0, 0), (0, more)))
        self.swing, self.daily, self.durations_s = (
            np.pad(each, ((0, more), (0, 0))) for each in (self.swing, self.daily, self.durations_s)
        )
        self._name_columns()
        self._free = list(range(size + more - 1, size - 1, -1))
