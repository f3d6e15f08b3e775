"""Timestamps: dates in any common spelling, times of day, epochs and elapsed time."""

import math
import re
from contextlib import suppress
from datetime import datetime

import numpy as np

from slurm_colo.history.importers.cells import TIME_UNITS, BadCell, is_unknown, split_unit, to_float
from slurm_colo.history.importers.log import Floats
from slurm_colo.model import ColoError
from slurm_colo.tables.dates import unix_time

EARLIEST_UNIX_S = 1e9  # a smaller time counts from the start of the log or of the day
_DAY_S = 86400
_PAST_THE_HOUR = re.compile(r"(?<=\d):(\d\d)(?::(\d\d))?([.,]\d+)?")
_MAX_HOURS = 5000 * 24
_WAY_OUT = "it is not a time; if samples are evenly spaced, add --interval SECONDS"


class Clock:
    """Reads a time column cell by cell. Only all its dates together tell day from month.

    Parsing a date is too slow for every row, so that is done once for each hour.
    """

    def __init__(self, unit: str | None, decimal: str | None) -> None:
        self._unit = unit
        self._decimal = decimal or "."
        self._hours: dict[str, tuple[int, float]] = {}  # what `read` gives for the full hour
        self._dated: list[tuple[str, float, float]] = []  # as Unix time, month first and day first
        self._wrap_s: int | None = None

    def read(self, cell: str) -> tuple[float, float]:
        """A number for the date and hour, or -1, and the seconds since then."""
        if not (match := _PAST_THE_HOUR.search(cell)):
            return -1, self._number(cell)
        minutes, seconds, fraction = match.groups()
        before, fraction_s = cell[: match.start()], float(f".{fraction[1:]}") if fraction else 0.0
        if fraction and seconds is None and before.strip().isdecimal():
            self._wrap_s = 3600  # a spreadsheet shows nvidia-smi's times as 22:27.9
            return -1, 60 * int(before) + int(minutes) + fraction_s
        if (hour := f"{before}:00{cell[match.end() :]}") not in self._hours:
            self._hours[hour] = self._read_hour(hour.strip())
        code, hour_s = self._hours[hour]
        return code, hour_s + 60 * int(minutes) + int(seconds or 0) + fraction_s

    def resolve(self, codes: Floats, seconds: Floats, notes: list[str]) -> Floats:
        """Unix time, or time from any origin if the log has no dates."""
        if not self._dated:
            return self._undated(seconds, notes)
        if (codes[~np.isnan(seconds)] < 0).any():
            raise ColoError("only some of its times have a date; write them all one way")
        readings = np.array([times_s for _, *times_s in self._dated]).T
        # 01/02 followed by 01/03 is the next day rather than the next month.
        hours_s = min(readings, key=lambda each: np.nan_to_num(np.ptp(each), nan=np.inf))
        if not np.isnan(readings).any() and (readings[0] != readings[1]).any():
            date = datetime.fromtimestamp(hours_s[0])
            notes.append(f"read the date {self._dated[0][0].split()[0]} as {date:%d %B %Y}")
        hours_s = np.where(np.isnan(hours_s), np.fmax(*readings), hours_s)
        times: Floats = hours_s[codes.astype(np.intp)] + seconds
        return times

    def _read_hour(self, text: str) -> tuple[int, float]:
        if len(text) > 80 or len(self._hours) > _MAX_HOURS:
            raise BadCell(_WAY_OUT)
        if clock := re.fullmatch(r"(\d{1,3}):00 ?(?:([AP])M)?", text, re.IGNORECASE):
            self._wrap_s, hours = _DAY_S, int(clock[1])
            return -1, 3600 * (hours % 12 + 12 * (clock[2] in "Pp") if clock[2] else hours)
        month_first, day_first = (unix_time(text, order) for order in (False, True))
        if not (month_first or day_first):
            raise BadCell(_WAY_OUT)
        self._dated.append((text, month_first or math.nan, day_first or math.nan))
        return len(self._dated) - 1, 0

    def _number(self, cell: str) -> float:
        if self._decimal == ".":
            with suppress(ValueError):
                if 0 <= (value := float(cell)) < 1e19:
                    return value
        if is_unknown(cell):
            return math.nan
        digits, unit = split_unit(cell) or ("", "")
        if unit is not None and unit not in TIME_UNITS:
            raise BadCell(_WAY_OUT)
        self._unit = self._unit or unit
        if unit not in (None, self._unit) or abs(value := to_float(digits, self._decimal)) > 1e19:
            raise BadCell(_WAY_OUT)
        return value

    def _undated(self, numbers: Floats, notes: list[str]) -> Floats:
        known = numbers[~np.isnan(numbers)]
        if not known.size:
            return numbers
        if self._wrap_s:
            numbers[~np.isnan(numbers)] = np.unwrap(known, period=self._wrap_s)
            return numbers
        typical = float(np.median(known))
        for scale in (1.0, 1e-3, 1e-6, 1e-9):
            if EARLIEST_UNIX_S < typical * scale < 4 * EARLIEST_UNIX_S:
                return numbers * scale
        if self._unit:
            return numbers * TIME_UNITS[self._unit]
        if 40_000 < known.min() < known.max() < 70_000 and np.median(np.diff(known)) < 0.005:
            notes.append("read the times as a spreadsheet's day numbers")
            return (numbers - 25569) * _DAY_S
        notes.append("the times have no unit: read as seconds; if they are not, add --interval")
        return numbers
