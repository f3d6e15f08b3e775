"""When requests arrive: from a trace file, or from a seed."""

import csv
import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from slurm_colo.lab.textfile import open_text
from slurm_colo.model import ColoError

_TIME_COLUMNS = ("timestamp", "time_s", "arrival_s", "time")
_FORMAT = "give a CSV with a TIMESTAMP column of seconds or ISO 8601 times, one request a line"
_FEWEST_IN_WINDOW = 100  # fewer have no p99


def read_arrivals(path: Path) -> list[float]:
    """Sorted seconds from the first request."""
    try:
        with open_text(path, _FORMAT) as file:
            times_s = sorted(_times_s(file.readlines()))
    except (ValueError, csv.Error) as error:
        raise ColoError(f"{path}: {error}; {_FORMAT}") from error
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


def _times_s(lines: Sequence[str]) -> list[float]:
    header, delimiter, column = _layout(lines)
    rows, times_s = csv.reader(lines[header + 1 :], delimiter=delimiter), []
    for row in rows:
        cell = row[column].strip() if column < len(row) else ""
        if not "".join(row).strip() or row[0].startswith("#") or cell.lower() in _TIME_COLUMNS:
            continue
        try:
            times_s.append(_seconds(cell))
        except (ValueError, OverflowError):
            line = header + 1 + rows.line_num
            raise ValueError(f"line {line}: {cell[:40]!r} is not a time") from None
    return times_s


def _layout(lines: Sequence[str]) -> tuple[int, str, int]:
    """The header's line, below any title, the delimiter and the column. Else the first column."""
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
            if name := next((name for name in _TIME_COLUMNS if name in names), None):
                return index, delimiter if len(names) > 1 else "\t", names.index(name)
    return -1, ",", 0


def _seconds(cell: str) -> float:
    try:
        seconds = float(cell.replace(",", "."))
    except ValueError:
        moment = datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not math.isfinite(seconds):
        raise ValueError(cell)
    return seconds
