"""Utilization series: their mean, and how they are shortened. Light enough for the watcher."""

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from msgspec.structs import replace

from slurm_colo.model import Run

MAX_SAMPLES = 2048  # eight and a half hours at 15 s


def known_mean(series: Iterable[float | None]) -> float | None:
    known = [value for value in series if value is not None]
    return math.fsum(known) / len(known) if known else None


def thin(run: Run, max_samples: int = MAX_SAMPLES) -> Run:
    """The same run in at most `max_samples` longer samples."""
    if len(run.util_pct) <= max_samples:
        return run
    return replace(
        run,
        interval_s=run.interval_s * len(run.util_pct) / max_samples,
        util_pct=shorten(run.util_pct, max_samples),
    )


def shorten(series: Sequence[float | None], length: int) -> list[float | None]:
    """Average down to `length` samples, keeping the mean, the share of unknowns and their place.

    Averaging each window by itself would give one with a single reading the weight of a full
    one. So the readings are spread evenly over as many windows as they would fill.
    """
    count = len(series)
    if count <= length:
        return list(series)
    filled = _areas([value is not None for value in series], length)
    known = [value for value in series if value is not None]
    windows = [-(-int(area) // count) for area in filled]  # known windows so far, rounded up
    areas = _areas(known, windows[-1]) if known else []
    return [
        min(100.0, max(0.0, (areas[after] - areas[before]) / len(known)))
        if after > before
        else None
        for before, after in pairwise(windows)
    ]


def _areas(values: Sequence[float], parts: int) -> list[float]:
    """`parts` times the running sum at the edges of that many equal windows."""
    sums = array("d", accumulate(values, initial=0))  # an import may have millions
    edges = (divmod(edge * len(values), parts) for edge in range(parts + 1))
    return [sums[whole] * parts + (values[whole] * rest if rest else 0) for whole, rest in edges]
