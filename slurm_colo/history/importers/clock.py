"""Timestamps: dates in any common spelling, times of day, epochs and elapsed time."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

import dateutil.parser
import numpy as np

from slurm_colo.history.importers.cells import TIME_UNITS, BadCell, is_unknown, split_unit, to_float
from slurm_colo.history.importers.log import Floats
from slurm_colo.model import ColoError

EARLIEST_UNIX_S = 1e9  # a smaller time counts from the start of the log or of the day
_DAY_S = 86400
_STAMP = re.compile(
    r"(.{0,40}?)(?<![\d:])(\d{1,3}):(\d\d)(?::(\d\d))?([.,]\d+)?(?: ?([AaPp])[Mm])?"
    r" ?(Z|UTC|GMT|[A-Z]{3,4})? ?(?:([-+])(\d\d):?(\d\d)?)?( \d{4})?"
)
_SECONDS = re.compile(r"\d\d(?:\.\d+)?")
_NO_DATE = datetime(1, 1, 1)  # else dateutil takes what a date lacks from today
_MAX_DAYS = 5000
_WAY_OUT = "it is not a time; if samples are evenly spaced, add --interval SECONDS"


class Clock:
    """Reads a time column cell by cell. Only all its dates together tell day from month."""

    def __init__(self, unit: str | None, decimal: str | None) -> None:
        self._unit = unit
        self._decimal = decimal or "."
        self._days: dict[str, int] = {}
        self._zoned = False
        self._wrap_s: int | None = None
        self._minute = ("", 0.0, 0.0)  # the latest stamp up to its seconds, and what that means

    def read(self, cell: str) -> tuple[float, float]:
        """A number for the date, or -1, and the seconds since then."""
        minute_text, colon, second_text = cell.rpartition(":")
        if colon and minute_text == self._minute[0] and _SECONDS.fullmatch(second_text):
            return self._minute[1], self._minute[2] + float(second_text)
        day, seconds = self._read(cell) if colon else (-1, self._number(cell))
        if (
            day >= 0
            and cell.count(":") == 2
            and _SECONDS.fullmatch(second_text)
            and not self._zoned
        ):
            self._minute = (minute_text, day, round(seconds - float(second_text)))
        return day, seconds

    def _read(self, cell: str) -> tuple[float, float]:
        match = _STAMP.fullmatch(cell.strip())
        if not match:
            raise BadCell(_WAY_OUT)
        date, hour, minute, second, fraction, half, zone, sign, zone_h, zone_m, year = (
            match.groups()
        )
        seconds = float("." + fraction[1:]) if fraction else 0.0
        if fraction and second is None:  # a spreadsheet shows nvidia-smi's times as 22:27.9
            self._wrap_s = 3600
            return -1, int(hour) * 60 + int(minute) + seconds
        hours = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
        seconds += hours * 3600 + int(minute) * 60 + int(second or 0)
        if sign:
            seconds -= int(sign + "1") * (int(zone_h) * 3600 + int(zone_m or 0) * 60)
        if sign or zone in ("Z", "UTC", "GMT"):
            self._zoned = True
        if not date:
            self._wrap_s = _DAY_S
            return -1, seconds
        return self._day(date + year if year else date), seconds

    def resolve(self, days: Floats, seconds: Floats, notes: list[str]) -> Floats:
        """Unix time, or time from any origin if the log has no dates."""
        if not self._days:
            return self._undated(seconds, notes)
        if (days[~np.isnan(seconds)] < 0).any():
            raise ColoError("only some of its times have a date; write them all one way")
        candidates = [_midnights(date) for date in self._days]
        shared = [form for form in candidates[0] if all(form in each for each in candidates)]
        if shared:
            # 01/02 followed by 01/03 is the next day rather than the next month.
            readings = [[each[form] for each in candidates] for form in shared]
            midnights = min(readings, key=lambda reading: max(reading) - min(reading))
            if any(reading != midnights for reading in readings):
                date = datetime.fromtimestamp(midnights[0], UTC)
                notes.append(f"read the date {next(iter(self._days)).strip()} as {date:%d %B %Y}")
        else:
            midnights = [next(iter(each.values())) for each in candidates]
        times: Floats = np.array(midnights)[days.astype(np.intp)] + seconds
        if self._zoned:
            return times
        noon = datetime.fromtimestamp(midnights[0] + _DAY_S / 2, UTC)
        return times + (noon.replace(tzinfo=None).timestamp() - noon.timestamp())

    def _day(self, date: str) -> int:
        if date not in self._days:
            if len(self._days) > _MAX_DAYS or not _midnights(date):
                raise BadCell(_WAY_OUT)
            self._days[date] = len(self._days)
        return self._days[date]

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


def _midnights(date: str) -> dict[str, float]:
    """The date's start in UTC, for each field that its first number can be.

    dateutil is too slow for every row, so it is given each distinct date, without the time.
    """
    words = re.findall(r"\d+|[A-Za-z]{3,}", date)
    first = re.search(r"\d{1,4}", date)
    if not first or (len(words) < 3 and not re.search(r"\d{8}", date)):
        return {}
    found = {}
    for field in "year", "month", "day":
        with suppress(ValueError, OverflowError):
            day = dateutil.parser.parse(
                " ".join(words), default=_NO_DATE, dayfirst=field == "day", ignoretz=True
            )
            if 1970 < day.year < 2100 and getattr(day, field) == int(first[0]):
                found[field] = day.replace(tzinfo=UTC).timestamp()
    return found
