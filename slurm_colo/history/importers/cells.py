"""Numbers as people write them: with units, grouped digits, or a word for unknown."""

import math
import re
import unicodedata

# NVIDIA's tools write MB for MiB, and so do nearly all scripts. Where one means 10^6 bytes, this
# errs towards more room.
MEMORY_UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 2.0**-20),
    **dict.fromkeys(("k", "kb", "kib"), 2.0**-10),
    **dict.fromkeys(("m", "mb", "mib"), 1.0),
    **dict.fromkeys(("g", "gb", "gib"), 2.0**10),
}
PERCENT_UNITS = {
    **dict.fromkeys(("%", "pct", "perc", "percent", "percentage"), 1.0),
    **dict.fromkeys(("fraction", "frac", "ratio"), 100.0),
}
TIME_UNITS = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
}
MAX_MEM_MIB = 1 << 22
BLANK = -math.inf  # an empty cell, where NaN is a reading that says "unknown"

_DCGM_BLANKS = {
    float(blank + why) for blank in (2**31 - 16, 2**63 - 16, 2**47) for why in range(16)
}
_UNKNOWN = re.compile(
    r"\[[a-z /]+\]|#?n/?a|<na>|nan|null|none|unknown|not supported|err!|[-\u2013\u2014?]+|-1(\.0+)?"
)
_QUANTITY = re.compile(r"([-+]?[.,]?\d[\d.,' ]{0,40}?(?:e[-+]?\d{1,2})?) *(%|°?[a-z]{1,10})?")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    decimal: re.compile(rf"[1-9]\d{{0,2}}([{group}' ])\d{{3}}(?:\1\d{{3}})*(?:[{decimal}]\d+)?")
    for decimal, group in (".,", ",.")
}
_PLAIN = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)(?: (%|MiB))?", re.ASCII)
_CACHE_SIZE = 20_000


class BadCell(Exception):
    """The message says what is wrong with the cell."""


def clean(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("\u2019", "'").replace("−", "-")
    return text.strip(" \t\n\"'=").lower()


def is_unknown(cell: str) -> bool:
    text = clean(cell)
    return not text or bool(_UNKNOWN.fullmatch(text))


def split_unit(cell: str) -> tuple[str, str | None] | None:
    """The digits and the unit of a cell that holds a quantity."""
    match = _QUANTITY.fullmatch(clean(cell))
    return (match[1], match[2]) if match else None


def to_float(digits: str, decimal: str | None) -> float:
    """`decimal` is the mark. If that is None it may be either, and then digits are not grouped."""
    if not decimal and _EITHER_MARK.fullmatch(digits):
        raise BadCell("its mark may be decimal or group thousands; add --decimal , or .")
    if decimal and (grouped := _GROUPED[decimal].fullmatch(digits)):
        digits = digits.replace(grouped[1], "")
    try:
        return float(digits.replace(decimal or ",", "."))
    except ValueError:
        raise BadCell("it is not a plain number; give its decimal mark with --decimal") from None


class Readings(dict[str, float]):
    """Maps one column's cells to percent or MiB. Logs repeat their values, hence the cache."""

    def __init__(self, units: dict[str, float], unit: str | None, decimal: str | None) -> None:
        self.units = units
        self.unit = unit  # of cells without their own; None leaves them unscaled
        self._decimal = decimal

    def __missing__(self, cell: str) -> float:
        value = self._parse(cell)
        if len(self) < _CACHE_SIZE:
            self[cell] = value
        return value

    def _parse(self, cell: str) -> float:
        if plain := _PLAIN.fullmatch(cell):  # nearly all are, and this is much quicker
            return self._scale(plain[1], plain[2].lower() if plain[2] else self.unit)
        if is_unknown(cell):
            return math.nan if cell.strip() else BLANK
        if (quantity := split_unit(cell)) is None:
            raise BadCell("it is not a number")
        return self._scale(quantity[0], quantity[1] or self.unit)

    def _scale(self, digits: str, unit: str | None) -> float:
        if unit is not None and unit not in self.units:
            raise BadCell("that unit does not fit the column")
        self.unit = self.unit or unit
        scale = self.units[unit] if unit else 1.0
        is_percent = self.units is PERCENT_UNITS
        never_thousands = (is_percent or scale > 1) and _EITHER_MARK.fullmatch(digits)
        value = to_float(digits, digits[-4] if never_thousands else self._decimal)
        if scale >= 1 and unit and value in _DCGM_BLANKS:
            return math.nan
        if is_percent and not 0 <= value * scale <= 100.001:
            raise BadCell("it is not between 0 and 100%")
        if not 0 <= value * scale <= (MAX_MEM_MIB if unit else MAX_MEM_MIB << 20):
            raise BadCell("no GPU has that much memory; check --mem-unit")
        return min(value * scale, 100.0) if is_percent else value * scale
