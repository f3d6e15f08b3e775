"""A column of dates with times, as programs write them and as spreadsheets write them again."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from slurm_colo.model import ColoError

_NO_DATE = datetime(1, 1, 1)  # else dateutil takes what a text lacks from today


def unix_times(texts: Collection[str]) -> dict[str, float]:
    """Each text that is a date, as Unix time. Without a zone it is local time.

    One date such as 16/3/2026 settles whether day or month comes first in all the others.
    """
    times, others = {}, []
    for text in texts:
        try:
            times[text] = (
                float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
            )
        except (ValueError, OverflowError):
            others.append(text)
    month_first, day_first = (_read(others, order) for order in (False, True))
    if len(month_first) == len(day_first) and month_first != day_first:
        text = next(text for text in others if month_first.get(text) != day_first.get(text))
        raise ColoError(
            f"the date {text!r} may have its day or its month first; write dates as 2026-03-16"
        )
    return times | max(month_first, day_first, key=len)


def parse_date(text: str, day_first: bool) -> datetime | None:
    """None if it is no whole date, or if its numbers can only be in the other order."""
    import dateutil.parser  # takes 20 ms, and most files need none of it

    year_first = text[:4].isdecimal()
    with suppress(ValueError, OverflowError):
        date = dateutil.parser.parse(text, default=_NO_DATE, dayfirst=day_first and not year_first)
        first = text[:2].rstrip("/.- ")
        in_order = year_first or not text[:1].isdecimal() or any(map(str.isalpha, text[:4]))
        if date.year > 1970 and (in_order or int(first) == (date.day if day_first else date.month)):
            return date
    return None


def _read(texts: Collection[str], day_first: bool) -> dict[str, float]:
    return {text: date.timestamp() for text in texts if (date := parse_date(text, day_first))}
