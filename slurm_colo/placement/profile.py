"""What a program's earlier runs say about its next one. Loads are fractions of a GPU, 0 to 1."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Self, TypeVar

import numpy as np
from msgspec import Struct

from slurm_colo.model import QUIET_PCT, Run, format_size
from slurm_colo.placement.arrays import Floats, Ints

MAX_RUNS = 32
RECENT_RUNS, MEASURED_RUNS = 20, 5
POINTS = 64
DAY_BINS = 48
WARMUP_S = 300.0

_RECENCY = 0.9  # a run's weight against the next newer one's
_SHAPE_RUNS = 4
_SIZE_RUNS = 10
_EXIT_SAMPLES = 3
_DAY_S = 86400
_FEW_UNKNOWN = 0.2
_LONG_STRETCH = 20  # samples
_MOST_OF_A_RUN = 0.75
LONG_RUN_S = 6 * 3600  # anything shorter says nothing about the time of day
_MEMORY_MARGIN = 1.1
_SIMILAR_MEMORY_MARGIN = 1.3
_SIMILAR_LOAD_MARGIN = 1.2
# For a job that cannot be run again. Chosen on five replayed campuses, where a single run with
# other arguments said little of the next.
_SAFE_MARGIN, _SAFE_RUNNING_MARGIN = 1.25, 1.5
_SAFE_SIMILAR_MARGINS = 8.0, 3.0, 1.5  # after one run, two, and more
_UNOPENED_MIB, _LOADING_S = 64, 1800  # a run that never opened its GPU may have been loading data
_OUT_OF_MEMORY_GROWTH = 1.5
LEAST_MARGIN_MIB = 256  # a margin in percent is too thin for a small job

_Run = TypeVar("_Run")


class Load(Struct, frozen=True, eq=False):
    """How busy a job keeps a GPU. All but `first` and `peak` leave the warm-up out."""

    mean: float
    first: float
    peak: float
    p80: float
    variance: float = 0.0  # over time, within a run
    doubt: float = 0.0  # how far above `mean` a whole run's mean may turn out, squared
    warmup_s: float = 0.0
    step_s: float = 1.0
    shape: Floats | None = None  # POINTS means from the start, a step apart; NaN where unknown
    daily: Floats | None = None  # by time of day; the dot product of two is their covariance

    @classmethod
    def flat(cls, level: float) -> Self:
        return cls(level, level, level, level)


class Digest(Struct, frozen=True, eq=False):
    """One run, reduced to a fixed size."""

    duration_s: float
    load: Load | None
    peak_mem_mib: int | None
    out_of_memory_mib: int | None
    started_s: float = 0.0
    swappable: bool | None = None


class Profile(Struct, frozen=True, eq=False):
    durations_s: Floats  # newest first
    load: Load | None  # None: no run's load could be attributed
    peak_mem_mib: int | None
    memory_mib: int | None  # what to reserve
    note: str | None  # why that is more than usual
    sure: bool = True  # these were finished runs with the same arguments
    safe_memory_mib: int | None = None  # what to reserve for a job that cannot be run again
    swappable: bool = True  # as far as is known


def runs_that_count(newest: Callable[[bool, bool, int], Sequence[_Run]]) -> list[_Run]:
    """Of a program's runs. `newest(same_arguments, measured, count)` finds so many of a kind.

    The load of a job that shares is often unknown. So that sharing doesn't wear its profile away,
    the latest runs with a known load always count. A run may come twice.
    """
    return [
        run
        for measured, count in ((True, MEASURED_RUNS), (False, RECENT_RUNS))
        for run in newest(True, measured, count) or newest(False, measured, count)
    ]


def build_profile(
    runs: Iterable[Run], *, similar: bool = False, running: bool = False
) -> Profile | None:
    """Sum up runs, given in any order.

    Margins are wider if they are `similar`, with other arguments, or are still `running`.
    """
    newest = sorted(runs, key=lambda run: run.started_s, reverse=True)[:MAX_RUNS]
    digests = [
        Digest(
            run.duration_s,
            summarize(own_samples(run), run.interval_s, run.started_s),
            run.peak_mem_mib,
            run.out_of_memory_mib,
            run.started_s,
            run.sharing.swappable if run.sharing else None,
        )
        for run in newest
    ]
    return combine(digests, similar=similar, running=running) if digests else None


def combine(runs: Iterable[Digest], *, similar: bool = False, running: bool = False) -> Profile:
    """Make a profile of one or more runs, given in any order."""
    digests = sorted(runs, key=_age, reverse=True)[:MAX_RUNS]
    unsure = similar or running
    loads = [each.load for each in digests if each.load]
    load = _blend(loads, _SIMILAR_LOAD_MARGIN if unsure else 1.0) if loads else None
    durations_s = np.array([each.duration_s for each in digests])
    sized = [(need, each) for each in digests[:_SIZE_RUNS] if (need := _need_mib(each, unsure))]
    swappable = next((each.swappable for each in digests if each.swappable is not None), True)
    if not sized:
        return Profile(durations_s, load, None, None, None, not unsure, None, swappable)
    # One large run counts while it is the newest, and after that only if another was as large.
    second_largest = sorted(sized, key=lambda entry: entry[0])[-2:][0]
    memory_mib, run = max(sized[0], second_largest, key=lambda entry: entry[0])
    note = None
    if lacked_mib := run.out_of_memory_mib:
        note = f"an earlier run ran out of GPU memory with {format_size(lacked_mib)} while sharing"
    safe_mib = _safe_mib([each for _, each in sized], similar, running)
    return Profile(
        durations_s, load, run.peak_mem_mib, memory_mib, note, not unsure, safe_mib, swappable
    )


def _age(run: Digest) -> tuple[float, ...]:
    """Of the tasks of an array that started together, the most demanding counts as the newest."""
    return run.started_s, run.peak_mem_mib or 0, run.duration_s, run.load.mean if run.load else 0


def _safe_mib(runs: Sequence[Digest], similar: bool, running: bool) -> int | None:
    """Every large run counts. After one that ran out, nobody knows how much it wanted."""
    runs = [run for run in runs if not _may_not_have_begun(run, running)]
    if not runs or runs[0].out_of_memory_mib:
        return None
    peak_mib = max(max(run.peak_mem_mib or 0, run.out_of_memory_mib or 0) for run in runs)
    margin = _SAFE_RUNNING_MARGIN if running else _SAFE_MARGIN
    margin = _SAFE_SIMILAR_MARGINS[: len(runs)][-1] if similar else margin
    return max(round(peak_mib * margin), *(_need_mib(run, similar) for run in runs))


def _may_not_have_begun(run: Digest, running: bool) -> bool:
    unopened = (run.peak_mem_mib or 0) < _UNOPENED_MIB and not run.out_of_memory_mib
    return unopened and (running or run.duration_s < _LOADING_S)


def best_profile(
    stored: Profile | None, siblings: Callable[[bool], Profile | None]
) -> Profile | None:
    """Runs with the same arguments come first, and among those the finished ones.

    Running ones count before finished ones once they use more than those would reserve.
    `siblings` sums up the runs that are still going: only those with the same arguments, or all.
    """
    sure = stored is not None and stored.sure
    running = siblings(True)
    if running and not sure:
        return running
    running = running if sure else siblings(False)
    outgrown = stored and running and (running.peak_mem_mib or 0) > (stored.memory_mib or 0)
    return running if outgrown else stored or running


def _need_mib(run: Digest, similar: bool) -> int:
    """0 if it is unknown. A job that never touched its GPU is small."""
    held_mib = 0 if run.peak_mem_mib is None else with_margin(run.peak_mem_mib, similar=similar)
    return max(held_mib, math.ceil((run.out_of_memory_mib or 0) * _OUT_OF_MEMORY_GROWTH))


def with_margin(peak_mib: int, *, similar: bool = False) -> int:
    """What to reserve for a sampled peak, which misses spikes."""
    margin = _SIMILAR_MEMORY_MARGIN if similar else _MEMORY_MARGIN
    return max(round(peak_mib * margin), peak_mib + LEAST_MARGIN_MIB)


def samples_of(run: Run) -> Floats:
    """A run's load, with NaN where it is unknown."""
    return np.array(run.util_pct, dtype=np.float64) / 100


def own_samples(run: Run) -> Floats:
    """The samples that stand for the whole run. A log has gaps by chance, and so keeps all."""
    return samples_of(run) if run.source == "import" else unbiased(samples_of(run))


def mean_load_pct(run: Run) -> float | None:
    known = (samples := own_samples(run))[~np.isnan(samples)]
    return round(100 * float(known.mean()), 6) if known.size else None


def unbiased(samples: Floats) -> Floats:
    """Makes unknown the samples that were known only because the GPU had little to do.

    A job that shares is measured in its idle moments and lost from sight in its busy ones. So where
    much is unknown, a stretch of known samples counts whole only if it is most of the run. Another
    long stretch counts from its first busy sample to its last, and a short one not at all.
    """
    unknown, size = np.isnan(samples), samples.size
    if np.count_nonzero(unknown) <= _FEW_UNKNOWN * size:
        return samples
    stretch, busy = unknown.cumsum(), samples > QUIET_PCT / 100
    after_busy = np.maximum.accumulate(np.where(busy, stretch, -1)) == stretch
    next_busy = np.minimum.accumulate(np.where(busy, stretch, size + 1)[::-1])[::-1]
    length = np.bincount(stretch, ~unknown)[stretch]
    long = length >= min(_LONG_STRETCH, size / 4)
    kept = (length >= _MOST_OF_A_RUN * size) | (long & after_busy & (next_busy == stretch))
    return np.where(kept, samples, np.nan)


def steady_part(samples: Floats, interval_s: float) -> slice:
    """A run without its warm-up and its exit, by which any two runs would look correlated.

    The warm-up is five minutes. In a short run it is the first quarter, or up to half if the GPU
    is first used that late.
    """
    size, busy = samples.size, (samples > 0).nonzero()[0]
    first, last = (int(busy[0]), int(busy[-1])) if busy.size else (0, size - 1)
    warmup = min(WARMUP_S / interval_s, size / 2, max(size / 4, first + 1))
    return slice(math.ceil(warmup), max(last, size - _EXIT_SAMPLES))


def summarize(samples: Floats, interval_s: float, started_s: float) -> Load | None:
    """One run's load, or None if no sample is known."""
    at = (~np.isnan(samples)).nonzero()[0]
    if not at.size:
        return None
    known, part = samples[at], steady_part(samples, interval_s)
    within = slice(at.searchsorted(part.start), at.searchsorted(part.stop))
    at, values = at[within], known[within]
    steady = values if at.size else known
    mean = float(np.add.reduce(steady)) / steady.size  # `mean` and `var` take much longer
    deviations, stride = steady - mean, math.ceil(samples.size / POINTS)
    daily = None
    if at.size * interval_s >= LONG_RUN_S:
        bins = ((started_s + at * interval_s) * DAY_BINS // _DAY_S % DAY_BINS).astype(np.intp)
        swing = _bin_means(bins, deviations, DAY_BINS)
        unknown = np.isnan(swing)
        daily = np.where(unknown, 0, swing) / math.sqrt(DAY_BINS - np.count_nonzero(unknown))
    return Load(
        mean=mean,
        first=float(known[0]),
        peak=float(known[known.argmax()]),
        p80=float(np.sort(steady)[int(0.8 * steady.size)]),
        variance=float(np.add.reduce(deviations * deviations)) / steady.size,
        warmup_s=part.start * interval_s,
        step_s=stride * interval_s,
        shape=_bin_means(at // stride, values, POINTS),
        daily=daily,
    )


def _bin_means(bins: Ints, values: Floats, size: int) -> Floats:
    counts = np.bincount(bins, minlength=size)
    return np.bincount(bins, values, size) / np.where(counts, counts, np.nan)


@cache
def _recency(count: int) -> Floats:
    weights = _RECENCY ** np.arange(count)
    return np.asarray(weights / weights.sum())


def _blend(loads: Sequence[Load], margin: float) -> Load:
    weights = _recency(len(loads))
    table = np.array([(x.mean, x.variance, x.first, x.p80, x.warmup_s) for x in loads])
    mean, variance, first, p80, warmup_s = (weights @ table).tolist()
    days = [each.daily for each in loads if each.daily is not None]
    return Load(
        mean=min(1.0, mean * margin),
        first=min(1.0, first * margin),
        peak=min(1.0, max(each.peak for each in loads) * margin),
        p80=min(1.0, p80 * margin),
        variance=variance,
        doubt=2 * float(weights @ np.maximum(table[:, 0] - mean, 0) ** 2),
        warmup_s=warmup_s,
        step_s=loads[0].step_s,
        shape=None if _is_flat(mean, variance) else _blend_shapes(loads[:_SHAPE_RUNS]),
        daily=_recency(len(days)) @ np.array(days) if days else None,
    )


def _is_flat(mean: float, variance: float) -> bool:
    """Pearson's coefficient would blow sampling noise up into a correlation."""
    return math.sqrt(variance) < min(max(mean / 4, 0.01), 0.08)


def _blend_shapes(loads: Sequence[Load]) -> Floats:
    """Average the shapes on the newest one's steps."""
    shapes = np.full((len(loads), POINTS + 1), np.nan)
    shapes[:, :POINTS] = [each.shape for each in loads]
    scale = np.array([[loads[0].step_s / each.step_s] for each in loads])
    at = np.minimum((np.arange(POINTS) + 0.5) * scale, POINTS).astype(np.intp)
    values = shapes[np.arange(len(loads))[:, None], at]
    known, weights = ~np.isnan(values), _recency(len(loads))
    total = weights @ known
    blended: Floats = weights @ np.where(known, values, 0) / np.where(total, total, np.nan)
    return blended
