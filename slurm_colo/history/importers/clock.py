"""Timestamps: dates in any common spelling, times of day, epochs and elapsed time."""

import math
import re
from contextlib import suppress
from datetime import datetime

import numpy as np

from slurm_colo.history.importers.cells import TIME_UNITS, BadCell, is_unknown, split_unit, to_float
from slurm_colo.history.importers.log import Floats
from slurm_colo.model import ColoError
from slurm_colo.tables.dates import EITHER_ORDER, NO_DATE, read_date, unix_time

EARLIEST_UNIX_S = 1e9  # a smaller time counts from the start of the log or of the day
_DAY_S = 86400
_NO_HOUR = re.compile(r"\d+:\d\d[.,]\d+")  # as a spreadsheet shows nvidia-smi's times: 22:27.9
_DIGITS_ONLY = re.compile(r"(20\d{6})[T_ -]?(\d\d)(\d\d)(\d\d)?")  # of `date +%Y%m%d%H%M%S`
_SHORT_YEAR = re.compile(r"\d\d([./-])\d\d\1\d\d\b")  # it may be first or last
_WAY_OUT = "it is not a time; if samples are evenly spaced, add --interval SECONDS"


class Clock:
    """Reads a time column cell by cell. Only all its dates together tell day from month."""

    def __init__(self, unit: str | None, decimal: str | None) -> None:
        self._unit = unit
        self._decimal = decimal
        self._first_date: str | None = None
        self._undated = self._time_of_day = False

    def read(self, cell: str) -> tuple[float, float]:
        """Its seconds with the month first, and with the day first. NaN where it cannot be so."""
        if digits := _DIGITS_ONLY.fullmatch(cell.strip()):
            cell = "{} {}:{}:{}".format(*digits.groups("00"))
        if ":" not in cell:
            number = self._number(cell)
            self._undated |= not math.isnan(number)
            return number, number
        if len(text := cell.strip()) > 80 or _NO_HOUR.fullmatch(text):
            raise BadCell(_WAY_OUT)
        month_first = unix_time(text, day_first=False)
        day_first = unix_time(text, day_first=True) if EITHER_ORDER.match(text) else month_first
        if month_first or day_first:
            self._first_date = self._first_date or text
            return month_first or math.nan, day_first or math.nan
        if not (time := read_date(text, False)) or time.date() != NO_DATE.date():
            raise BadCell(_WAY_OUT)
        self._undated = self._time_of_day = True
        seconds = (time.replace(tzinfo=None) - NO_DATE).total_seconds()
        return seconds, seconds

    def resolve(self, month_first: Floats, day_first: Floats, notes: list[str]) -> Floats:
        """Unix time, or time from any origin if the log has no dates."""
        if not self._first_date:
            return self._without_dates(month_first.copy(), notes)
        known = ~np.isnan(np.fmax(month_first, day_first))
        orders = [each for each in (month_first, day_first) if not np.isnan(each[known]).any()]
        if self._undated:
            raise ColoError("only some of its times have a date; write them all one way")
        if not orders:
            raise ColoError("only some of its dates have the day first; write them all one way")
        # 01/02 followed by 01/03 is the next day rather than the next month.
        times = min(orders, key=lambda each: np.ptp(each[known]))
        if (orders[0][known] != orders[-1][known]).any() or _SHORT_YEAR.match(self._first_date):
            date = datetime.fromtimestamp(times[known][0])
            notes.append(f"read the date {self._first_date} as {date:%d %B %Y}")
        return times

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

    def _without_dates(self, numbers: Floats, notes: list[str]) -> Floats:
        known = numbers[~np.isnan(numbers)]
        if not known.size:
            return numbers
        if self._time_of_day:
            numbers[~np.isnan(numbers)] = np.unwrap(known, period=_DAY_S)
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
