"""Reads CSV files as people save them, and names the file and line of any fault."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from slurm_colo.lab.textfile import open_text
from slurm_colo.model import ColoError

_TITLE_LINES = 20
# Where commas don't separate columns, 4,096 or 4.096 may mean four thousand or four.
_AMBIGUOUS = {
    delimiter: re.compile(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}")
    for delimiter, marks in {";": ".,", "\t": ",", "|": ","}.items()
}
_UNKNOWN = {"", "n/a", "[n/a]", "na", "nan", "null", "none"}


class Table:
    """Iterate for the rows' values in the order of `columns`, then `optional` ("" if absent)."""

    def __init__(self, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._path, self._columns, self._optional = path, columns, optional
        self._line = 1
        self._ambiguous: re.Pattern[str] | None = None

    def __iter__(self) -> Iterator[list[str]]:
        try:
            with open_text(self._path, "check the file") as lines:
                yield from self._rows(lines)
        except (csv.Error, UnicodeError) as error:
            raise self.fault(f"this is not CSV text ({error})", "save it as UTF-8 CSV") from error

    def fault(self, cause: str, step: str) -> ColoError:
        return ColoError(f"{self._path}, line {self._line}: {cause}; {step}")

    def number(self, column: str, text: str, low: float, high: float) -> float:
        try:
            value = float(text.replace(",", ".") if self._ambiguous else text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise self.fault(
                f"{column} is {text[:40]!r}", f"write a number from {low:g} to {high:.0f}"
            )
        if self._ambiguous and value * 1000 <= high and self._ambiguous.fullmatch(text):
            raise self.fault(
                f"{column} is {text!r}, which may be {value:g} or {value * 1000:.0f}",
                "save the file with commas between columns and no thousands separators",
            )
        return value

    def number_or_nan(self, column: str, text: str, low: float, high: float) -> float:
        return math.nan if text.lower() in _UNKNOWN else self.number(column, text, low, high)

    def _rows(self, lines: Iterator[str]) -> Iterator[list[str]]:
        # A title, a comment or Excel's "sep=;" may stand above the header.
        top = list(itertools.islice(lines, _TITLE_LINES))
        named = [sum(name in _column_name(line) for name in self._columns) for line in top] or [0]
        skipped = named.index(max(named))
        head = top[skipped] if top else ""
        delimiter = max(",;\t|", key=head.count)
        self._ambiguous = _AMBIGUOUS.get(delimiter)
        reader = csv.reader(
            itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True
        )
        self._line = skipped + 1
        header = [_column_name(name) for name in next(reader, [])]
        places = self._places(header)
        width = max(place for place in places if place is not None) + 1
        for row in reader:
            self._line = skipped + reader.line_num
            if not "".join(row).strip():
                continue
            if len(row) < width or "".join(row[len(header) :]).strip():
                raise self.fault(
                    f"{len(row)} values under a header of {len(header)}", "mend or remove the line"
                )
            yield ["" if place is None else row[place].strip() for place in places]

    def _places(self, header: list[str]) -> list[int | None]:
        wanted = [*self._columns, *self._optional]
        for name in wanted:
            if header.count(name) > 1:
                raise self.fault(f"two columns are named {name}", "remove one")
        if missing := [name for name in self._columns if name not in header]:
            raise self.fault(
                f"no column named {missing[0]}",
                f"the first line must name {', '.join(self._columns)}",
            )
        return [header.index(name) if name in header else None for name in wanted]


def _column_name(text: str) -> str:
    return re.sub(r"[ -]", "_", text.strip().lower())
