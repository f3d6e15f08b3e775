"""CSV and its relatives, from nvidia-smi, scripts and spreadsheets."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat

from slurm_colo.history.importers import nvitop
from slurm_colo.history.importers.cells import MEMORY_UNITS, PERCENT_UNITS, TIME_UNITS
from slurm_colo.history.importers.columns import measures_gpu, recognize
from slurm_colo.history.importers.headerless import guess_names
from slurm_colo.history.importers.log import Hints, Row, Table
from slurm_colo.history.importers.scan import looks_like_data
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError
from slurm_colo.tables.text import delimiter_of

MAX_LINE = 1 << 20
_UNITS = {*MEMORY_UNITS, *PERCENT_UNITS, *TIME_UNITS}
_WORD = re.compile(
    r"\[[^\]]{0,60}\]|\d{1,4}[-/]\d+[-/]\d+ \d+:\S+"  # [Not Supported], or a date with its time
    r"|\S+(?: (?:\[\S+\](?<!N/A\])|\(\S+\)|(?:%|[MG]iB|W)(?!\S)))?"
)
_GUESS_ROWS = 20_000


@dataclass
class _Start:
    """The first lines, among which are the header and the first samples."""

    rows: list[Row]

    @cached_property
    def data(self) -> list[Row]:
        return [row for row in self.rows if looks_like_data(row[1])]

    @cached_property
    def width(self) -> int:
        widths = Counter(len(_trimmed(cells)) for _, cells in self.data)
        return max(widths, key=lambda width: (widths[width], width), default=0)

    @cached_property
    def header(self) -> Row | None:
        """The row that names the most known columns, or else the words just above the data."""
        data_line = next((line for line, cells in self.data if len(cells) >= self.width), 0)

        def merit(row: Row) -> tuple[int, bool, int]:
            line, cells = row
            is_above = line < data_line
            return _score(cells), is_above and self._could_head(cells), -abs(line - data_line)

        wide = [row for row in self.rows if len(row[1]) >= self.width]
        best = max(wide, key=merit, default=None)
        return (best[0], _trimmed(best[1])) if best and any(merit(best)[:2]) else None

    @cached_property
    def units(self) -> Row | None:
        """A row of units under the header."""
        below = next((row for row in self.rows if self.header and row[0] > self.header[0]), None)
        return below if below and any(map(_unit, below[1])) and below not in self.data else None

    def _could_head(self, cells: list[str]) -> bool:
        is_remark = self.width == 1 and cells[0].startswith(("#", "`"))
        return len(_trimmed(cells)) == self.width and not looks_like_data(cells) and not is_remark


def read(source: Source, hints: Hints) -> Table:
    separator = delimiter_of(source.head) or " "
    start = _Start(list(_first_rows(source, separator)))
    if separator == " " and start.width == 1:  # then a space is part of the column's name
        separator, start = "\t", _Start(list(_first_rows(source, "\t")))
    width, header = start.width, start.header
    units_line, units = start.units or (0, [])
    table = Table(
        [],
        (row for row in _rows(source.lines(MAX_LINE), separator) if row[0] != units_line),
        header_line=header[0] if header else 0,
        decimal=None if separator == ";" else ".",
        may_be_cut=source.may_be_cut,
    )
    if not start.data:
        raise ColoError(
            "it has no table of samples; remove any title, or log with `nvidia-smi "
            "--query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 5`; "
            "docs/reference/log-formats.md has the other formats"
        )
    if hints.columns:
        table.names = given_names(hints.columns, max(width, len(header[1]) if header else 0))
    elif header:
        table.names = list(map(_with_unit, nvitop.renamed(header[1]), chain(units, repeat(""))))
    else:
        rows = islice(_rows(source.lines(MAX_LINE), separator), _GUESS_ROWS)
        sample = [c[:width] for _, c in rows if len(c) >= width and looks_like_data(c)]
        table.names = guess_names(sample or [start.data[0][1]], hints.decimal or table.decimal)
        table.notes.append(f"no header: read as --columns {','.join(table.names)}")
    return table


def given_names(names: tuple[str, ...], width: int) -> list[str]:
    if len(names) != width:
        raise ColoError(
            f"--columns names {len(names)} columns and the file has {width}; "
            "name each in order, with - for one to skip"
        )
    return list(names)


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        yield from enumerate(map(_WORD.findall, lines), 1)
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 0
    try:
        for cells in reader:
            if reader.line_num > line + 1 and any(_swallowed_rows(c, separator) for c in cells):
                raise csv.Error("a quotation mark is never closed")
            yield line + 1, cells
            line = reader.line_num
    except csv.Error as error:
        raise ColoError(f"line {line + 1}: {error}; mend that line") from error


def _swallowed_rows(cell: str, separator: str) -> bool:
    return cell.count("\n") > 1 and (cell.count(separator) > 1 or cell.endswith("\n"))


def _first_rows(source: Source, separator: str) -> Iterator[Row]:
    """Each line is split by itself, so that a stray quotation mark spoils only one."""
    for number, line in enumerate(source.head, 1):
        yield from (
            (number, cells) for _, cells in _rows([line], separator) if "".join(cells).strip()
        )


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(at + 1 for at, cell in enumerate(cells) if cell.strip())]


def _score(cells: list[str]) -> int:
    """How many columns this row names, if it is the header of a GPU log."""
    columns = [
        recognize(cell) for cell in nvitop.renamed(cells) if not cell[:1].isdigit() or " - " in cell
    ]
    return sum(map(bool, columns)) if any(map(measures_gpu, columns)) else 0


def _with_unit(name: str, cell: str) -> str:
    return f"{name} [{_unit(cell)}]" if _unit(cell) else name


def _unit(cell: str) -> str | None:
    unit = cell.strip(" []()").lower()
    return unit if unit in _UNITS else None
