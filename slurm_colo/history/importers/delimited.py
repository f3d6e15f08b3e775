"""CSV and its relatives, from nvidia-smi, scripts and spreadsheets."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from slurm_colo.history.importers.cells import MEMORY_UNITS, PERCENT_UNITS, TIME_UNITS
from slurm_colo.history.importers.columns import measures_gpu, recognize
from slurm_colo.history.importers.headerless import guess_names
from slurm_colo.history.importers.log import Hints, Row, Table
from slurm_colo.history.importers.scan import looks_like_data
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

MAX_LINE = 1 << 20
_SEPARATORS = ("\t", ";", "|", ",", " ")  # commas and spaces also occur inside cells
_UNITS = {*MEMORY_UNITS, *PERCENT_UNITS, *TIME_UNITS}
_WORD = re.compile(
    r"\[[^\]]{0,60}\]|\d{1,4}[-/]\d+[-/]\d+ \d+:\S+"  # [Not Supported], or a date with its time
    r"|\S+(?: (?:\[\S+\](?<!N/A\])|\(\S+\)|(?:%|[MG]iB|W)(?!\S)))?"
)
_GUESS_ROWS = 20_000


def read(source: Source, hints: Hints) -> Table:
    separator, start = max(
        ((separator, _start(source, separator)) for separator in _SEPARATORS),
        key=lambda option: _merit(*option),
    )
    data = [cells for _, cells in start if looks_like_data(cells)]
    width = _usual_width(data)
    header = _find_header(start, width)
    table = Table(
        [],
        _rows(source.lines(MAX_LINE), separator),
        header_line=header[0] if header else 0,
        decimal="." if separator == "," else None,
        may_be_cut=source.may_be_cut,
    )
    if not data or (not header and any("NVIDIA-SMI" in line for line in source.head)):
        raise ColoError(
            "it has no table of samples; log with `nvidia-smi --query-gpu=timestamp,index,"
            "utilization.gpu,memory.used --format=csv -l 5`; docs/history.md has the other formats"
        )
    if hints.columns:
        table.names = given_names(hints.columns, max(width, len(header[1]) if header else 0))
    elif header:
        table.names = _with_units(header, start)
    else:
        rows = islice(_rows(source.lines(MAX_LINE), separator), _GUESS_ROWS)
        sample = [c[:width] for _, c in rows if len(c) >= width and looks_like_data(c)]
        table.names = guess_names(sample)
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
            if reader.line_num > line + 1 and any(
                cell.count(separator) > 1 and cell.count("\n") > 1 for cell in cells
            ):
                raise csv.Error("a quotation mark is never closed")
            yield line + 1, cells
            line = reader.line_num
    except csv.Error as error:
        raise ColoError(f"line {line + 1}: {error}; mend that line") from error


def _start(source: Source, separator: str) -> list[Row]:
    """The first lines, each split by itself, so that a stray quotation mark spoils only one."""
    rows = []
    for number, line in enumerate(source.head, 1):
        rows += [(number, cells) for _, cells in _rows([line], separator) if "".join(cells).strip()]
    return rows


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(at + 1 for at, cell in enumerate(cells) if cell.strip())]


def _usual_width(data: list[list[str]]) -> int:
    widths = Counter(len(_trimmed(cells)) for cells in data)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _score(cells: list[str]) -> int:
    """How many columns this row names, if it is the header of a GPU log."""
    columns = [recognize(cell) for cell in cells if not cell[:1].isdigit() or " - " in cell]
    return sum(map(bool, columns)) if any(map(measures_gpu, columns)) else 0


def _merit(separator: str, start: list[Row]) -> tuple[int, bool]:
    data = [cells for _, cells in start if looks_like_data(cells)]
    width = _usual_width(data)
    header = _find_header(start, width)
    splits = sum(len(cells) > 1 for cells in data) > len(data) / 2
    score = _score(header[1]) if header else 0
    return score, splits and not score


def _find_header(start: list[Row], width: int) -> Row | None:
    """The row that names the most known columns, or else the words just above the data."""
    words = [row for row in start if len(row[1]) >= width and not looks_like_data(row[1])]
    scores = [(_score(cells), -line) for line, cells in words]
    if scores and max(scores)[0]:
        best = max(scores)[0]
        first_data = _first_data_line(start, width)
        tied = [row for row, score in zip(words, scores, strict=True) if score[0] == best]
        above = [row for row in tied if row[0] < first_data]
        line, cells = above[-1] if above else tied[0]
        return line, _trimmed(cells)
    named = [row for row in start if len(row[1]) >= width and _score(row[1]) > 1]
    above = [row for row in words if row[0] < _first_data_line(start, width)]
    above = [
        row
        for row in above
        if len(_trimmed(row[1])) == width and (width > 1 or row[1][0][0] not in "#`")
    ]
    return next(((line, _trimmed(cells)) for line, cells in named or above[-1:]), None)


def _first_data_line(start: list[Row], width: int) -> int:
    return next((line for line, c in start if len(c) >= width and looks_like_data(c)), 0)


def _with_units(header: Row, start: list[Row]) -> list[str]:
    """The header's names, with the units of a row below it that holds nothing else."""
    line, names = header
    below = next((cells for number, cells in start if number > line), [])
    units = [cell.strip(" []()").lower() for cell in below]
    if looks_like_data(below) or len(units) < len(names) or not _UNITS.intersection(units):
        return names
    return [f"{n} [{u}]" if u in _UNITS else n for n, u in zip(names, units, strict=False)]
