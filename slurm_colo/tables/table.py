"""Reads CSV files as people save them, and names the file and line of any fault."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from slurm_colo.model import ColoError
from slurm_colo.tables.text import READ_ERRORS, delimiter_of, open_text

UNKNOWN = {"", "n/a", "[n/a]", "na", "nan", "null", "none"}
# Where commas don't separate columns, 4,096 or 4.096 may mean four thousand or four.
_AMBIGUOUS = {
    delimiter: re.compile(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}")
    for delimiter, marks in {";": ".,", "\t": ",", "|": ","}.items()
}


class Table:
    """Iterate for the rows' values in the order of `columns`, then `optional` ("" if absent)."""

    def __init__(self, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._path, self._columns, self._optional = path, columns, optional
        self._ambiguous: re.Pattern[str] | None = None
        self.line = 1

    def __iter__(self) -> Iterator[list[str]]:
        rows = self.rows()
        header = next(rows)
        places = self._places(header)
        width = max(place for place in places if place is not None) + 1
        for row in rows:
            if len(row) < width or "".join(row[len(header) :]).strip():
                raise self.fault(
                    f"{len(row)} values under a header of {len(header)}", "mend or remove the line"
                )
            yield ["" if place is None else row[place].strip() for place in places]

    def rows(self, title_lines: int = 20) -> Iterator[list[str]]:
        """The header's names, or [] if there is no header, then each row that is not blank."""
        try:
            with open_text(self._path) as lines:
                top = list(itertools.islice(lines, title_lines))
                delimiter, wanted = delimiter_of(top) or "\t", {*(self._columns or self._optional)}
                names = [column_names(line, delimiter) for line in top]
                # A title, a comment or Excel's "sep=;" may stand above the header.
                header = max([[], *names], key=lambda each: len(wanted.intersection(each)))
                above = names.index(header) + 1 if header else 0
                self.line = max(above, 1)
                if len(header) == 1:  # in a lone column, a comma is a decimal mark
                    delimiter = "\t"
                self._ambiguous = _AMBIGUOUS.get(delimiter)
                # Files that name the same run may come from systems that store accents differently.
                rest = (
                    unicodedata.normalize("NFC", line)
                    for line in itertools.chain(top[above:], lines)
                )
                reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
                yield header
                for row in reader:
                    self.line = above + reader.line_num
                    if "".join(row).strip():
                        yield row
        except READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise ColoError(f"cannot read {self._path} ({cause}); check the file") from error
        except (csv.Error, UnicodeError) as error:
            raise self.fault(f"this is not CSV text ({error})", "save it as UTF-8 CSV") from error

    def fault(self, cause: str, step: str) -> ColoError:
        return ColoError(f"{self._path}, line {self.line}: {cause}; {step}")

    def number(self, column: str, text: str, low: float, high: float) -> float:
        try:
            value = float(text.replace(",", ".") if self._ambiguous else text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise self.fault(
                f"{column} is {text[:40]!r}",
                f"write a number from {low:g} to {high:.0f}, with no unit or thousands separator",
            )
        if self._ambiguous and value * 1000 <= high and self._ambiguous.fullmatch(text):
            raise self.fault(
                f"{column} is {text!r}, which may be {value:g} or {value * 1000:.0f}",
                "save the file with commas between columns and no thousands separators",
            )
        return value

    def number_or_nan(self, column: str, text: str, low: float, high: float) -> float:
        return math.nan if text.lower() in UNKNOWN else self.number(column, text, low, high)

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


def column_names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [re.sub(r"[ -]", "_", cell.strip().lower()) for cell in cells]
