"""When requests arrive: from a trace file, or from a seed."""

import math
import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from slurm_colo.model import ColoError
from slurm_colo.tables.table import Table

_TIME_COLUMNS = ("timestamp", "time_s", "arrival_s", "time")
_FORMAT = "give a CSV with a TIMESTAMP column of seconds or ISO 8601 times, one request a line"
_FEWEST_IN_WINDOW = 100  # fewer have no p99


def read_arrivals(path: Path) -> list[float]:
    """Sorted seconds from the first request."""
    times_s = sorted(_times_s(Table(path, [], _TIME_COLUMNS)))
    if not times_s:
        raise ColoError(f"{path} holds no requests; {_FORMAT}")
    return [time_s - times_s[0] for time_s in times_s]


def window(arrivals_s: Sequence[float], duration_s: float, seed: int) -> tuple[float, list[float]]:
    """Draw a stretch of a trace, with a hundred requests if one has. Return its start and times."""
    rng = random.Random(seed)
    fullest = 0.0, arrivals_s[: bisect_left(arrivals_s, duration_s)]
    for _ in range(100):
        start_s = rng.uniform(0, max(0.0, arrivals_s[-1] - duration_s))
        first, last = (bisect_left(arrivals_s, at_s) for at_s in (start_s, start_s + duration_s))
        if last - first >= min(len(fullest[1]) + 1, _FEWEST_IN_WINDOW):
            fullest = start_s, arrivals_s[first:last]
            if last - first >= _FEWEST_IN_WINDOW:
                break
    return fullest[0], [at_s - fullest[0] for at_s in fullest[1]]


def _times_s(table: Table) -> Iterator[float]:
    """Without a header, the times are in the first column."""
    rows = table.rows()
    header = next(rows)
    column = next((header.index(name) for name in _TIME_COLUMNS if name in header), 0)
    for row in rows:
        cell = row[column].strip() if column < len(row) else ""
        if row[0].startswith("#") or cell.lower() in _TIME_COLUMNS:
            continue
        try:
            yield _seconds(cell)
        except (ValueError, OverflowError):
            raise table.fault(f"{cell[:40]!r} is not a time", _FORMAT) from None


def _seconds(cell: str) -> float:
    try:
        seconds = float(cell.replace(",", "."))
    except ValueError:
        moment = datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not math.isfinite(seconds):
        raise ValueError(cell)
    return seconds
