"""What a program's earlier runs say about its next one. Loads are fractions of a GPU, 0 to 1."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slurm_colo.model import Run, format_size
from slurm_colo.placement.arrays import Floats

MAX_RUNS = 32
POINTS = 128
WARMUP_S = 300.0

_RECENCY = 0.9  # a run's weight against the next newer one's
_MEMORY_MARGIN = 1.1
_SIMILAR_MEMORY_MARGIN = 1.3
_SIMILAR_LOAD_MARGIN = 1.2
_OUT_OF_MEMORY_GROWTH = 1.5
_CONTEXT_MIB = 256  # a margin in percent is too thin for a small job


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """How busy a job keeps a GPU. All but `first` and `peak` leave the warm-up out."""

    mean: float
    variance: float = 0.0  # over time, within a run
    doubt: float = 0.0  # the variance of the mean from run to run
    first: float = 0.0
    peak: float = 0.0
    p80: float = 0.0
    warmup_s: float = 0.0
    step_s: float = 1.0
    shape: Floats | None = None  # POINTS means from the start, a step apart; NaN where unknown

    @classmethod
    def flat(cls, level: float, doubt: float = 0.0) -> "Load":
        return cls(level, doubt=doubt, first=level, peak=level, p80=level)


@dataclass(frozen=True, slots=True, eq=False)
class Digest:
    """One run, reduced to a fixed size."""

    duration_s: float
    load: Load | None
    peak_mem_mib: int | None
    out_of_memory_mib: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Profile:
    runs: int
    durations_s: Floats  # newest first
    load: Load | None  # None: no run's load could be attributed
    peak_mem_mib: int | None
    memory_mib: int | None  # what to reserve
    note: str | None = None  # why it is more than usual


def build_profile(runs: Iterable[Run], *, similar: bool = False) -> Profile | None:
    """Sum up runs, given in any order. `similar`: they had other arguments, so widen the margins."""
    newest = sorted(runs, key=lambda run: run.started_s, reverse=True)[:MAX_RUNS]
    return combine([digest(run) for run in newest], similar=similar) if newest else None


def samples_of(run: Run) -> Floats:
    """A run's load, with NaN where it is unknown."""
    return np.array(run.util_pct, dtype=float) / 100


def digest(run: Run) -> Digest:
    return Digest(run.duration_s, _load_of(run), run.peak_mem_mib, run.out_of_memory_mib)


def combine(digests: Sequence[Digest], *, similar: bool = False) -> Profile:
    """Make a profile of one or more runs, newest first."""
    loads = [each.load for each in digests if each.load]
    load = _blend(loads, _SIMILAR_LOAD_MARGIN if similar else 1.0) if loads else None
    peak_mib = max((d.peak_mem_mib for d in digests if d.peak_mem_mib is not None), default=None)
    memory_mib = None if peak_mib is None else with_margin(peak_mib, similar=similar)
    note = None
    lacked_mib = max(each.out_of_memory_mib or 0 for each in digests)
    if lacked_mib and lacked_mib * _OUT_OF_MEMORY_GROWTH > (memory_mib or 0):
        memory_mib = math.ceil(lacked_mib * _OUT_OF_MEMORY_GROWTH)
        note = f"an earlier run ran out of GPU memory with {format_size(lacked_mib)} while sharing"
    durations_s = np.array([each.duration_s for each in digests])
    return Profile(len(digests), durations_s, load, peak_mib, memory_mib, note)


def with_margin(peak_mib: int, *, similar: bool = False) -> int:
    """What to reserve for a sampled peak, which misses spikes."""
    margin = _SIMILAR_MEMORY_MARGIN if similar else _MEMORY_MARGIN
    return max(math.ceil(peak_mib * margin), peak_mib + _CONTEXT_MIB)


def _load_of(run: Run) -> Load | None:
    samples = samples_of(run)
    known = samples[~np.isnan(samples)]
    if not known.size:
        return None
    warmup = math.ceil(min(WARMUP_S / run.interval_s, samples.size / 4))
    # Every run starts and ends idle, which would make any two look correlated.
    samples[:warmup] = samples[-1] = np.nan
    steady = samples[~np.isnan(samples)]
    if not steady.size:
        steady = known
    stride = math.ceil(samples.size / POINTS)
    return Load(
        mean=float(steady.mean()),
        variance=float(steady.var()),
        first=float(known[0]),
        peak=float(known.max()),
        p80=float(np.quantile(steady, 0.8)),
        warmup_s=warmup * run.interval_s,
        step_s=stride * run.interval_s,
        shape=_bin_means(np.arange(samples.size) // stride, samples, POINTS),
    )


def _bin_means(bins: np.ndarray, values: Floats, size: int) -> Floats:
    known = ~np.isnan(values)
    counts = np.bincount(bins[known], minlength=size)
    return np.bincount(bins[known], values[known], size) / np.where(counts, counts, np.nan)


def _blend(loads: Sequence[Load], margin: float) -> Load:
    weights = _RECENCY ** np.arange(len(loads))
    weights /= weights.sum()
    table = np.array([(x.mean, x.variance, x.first, x.p80, x.warmup_s) for x in loads])
    mean, variance, first, p80, warmup_s = (weights @ table).tolist()
    return Load(
        mean=min(1.0, mean * margin),
        variance=variance,
        doubt=float(weights @ (table[:, 0] - mean) ** 2),
        first=min(1.0, first * margin),
        peak=min(1.0, max(each.peak for each in loads) * margin),
        p80=min(1.0, p80 * margin),
        warmup_s=warmup_s,
        step_s=loads[0].step_s,
        shape=loads[0].shape,
    )
