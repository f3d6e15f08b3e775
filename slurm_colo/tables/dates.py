"""Dates with times, as programs write them and as spreadsheets write them again.

Without a zone they are local.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from slurm_colo.model import ColoError

NO_DATE = datetime(1, 1, 1)  # else dateutil takes what a text lacks from today
# A weekday or the time of day may come before the date.
EITHER_ORDER = re.compile(r"(?:[A-Za-z]+,? |\d+:\S+ (?:[AP]M )?)?(\d\d?)[./-]\d")


@lru_cache(maxsize=64)  # each GPU of a round has the same time
def read_date(text: str, day_first: bool = False) -> datetime | None:
    """None if it is no date, or if its day and month can only be in the other order.

    A time of day without a date falls on `NO_DATE`.
    """
    with suppress(ValueError):  # a hundred times quicker. nvidia-smi writes ISO 8601 with slashes
        return datetime.fromisoformat(text.replace("/", "-"))
    import dateutil.parser  # takes 20 ms, and most files need none of it

    text = re.sub("(?:GMT|UTC)(?=[+-])", "", text)  # it takes GMT+2 for two hours behind GMT
    first = EITHER_ORDER.match(text)
    with suppress(ValueError, OverflowError):
        date = dateutil.parser.parse(
            text, default=NO_DATE, dayfirst=bool(first and day_first), tzinfos=_known_zone
        )
        if not first or int(first[1]) == (date.day if day_first else date.month):
            return date
    return None


def unix_time(text: str, day_first: bool) -> float | None:
    date = read_date(text, day_first)
    with suppress(ValueError, OverflowError):
        return date.timestamp() if date and date.year > 1970 else None
    return None


def unix_times(texts: Collection[str]) -> dict[str, float]:
    """Of each text that is a date or Unix time. One such as 16/3/2026 settles all their order."""
    numbers = {text: float(text) for text in texts if text.isdecimal()}
    others = [text for text in texts if text not in numbers]
    month_first, day_first = (
        {text: time_s for text in others if (time_s := unix_time(text, order))}
        for order in (False, True)
    )
    if len(month_first) == len(day_first) and month_first != day_first:
        text = min(text for text in others if month_first.get(text) != day_first.get(text))
        raise ColoError(
            f"the date {text!r} may have its day or its month first; write dates as 2026-03-16"
        )
    return numbers | max(month_first, day_first, key=len)


def _known_zone(name: str | None, offset_s: int | None) -> int | None:
    """A name such as CET says nothing that the local time does not. Then the offset is None."""
    return offset_s
