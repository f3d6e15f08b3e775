"""One pass over a table's rows: data becomes numbers; titles, headers and damage are set aside."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from slurm_colo.history.importers.cells import BadCell, clean, is_unknown, split_unit
from slurm_colo.history.importers.columns import Column, measures_gpu, recognize
from slurm_colo.history.importers.layout import Layout
from slurm_colo.history.importers.log import Floats, Hints, Row, Table
from slurm_colo.model import ColoError

MAX_SAMPLES = 4_000_000
MAX_GPUS = 1024
_SUMMARIES = {"total", "totals", "sum", "average", "avg", "mean", "median", "min", "max", "std"}
_STARTS_AS_DATA = re.compile(r"""\s*["'=]*[-+]?[.,]?\d""")


def fit(cells: list[str], width: int) -> list[str] | None:
    """The row without empty cells past the last column, if it has a cell for each."""
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return None
    return cells[:width]


def looks_like_data(cells: list[str]) -> bool:
    if not cells or cells[0].lstrip().startswith("#") or _is_summary(cells):
        return False
    return any(map(_STARTS_AS_DATA.match, cells)) or (any(cells) and all(map(is_unknown, cells)))


def _is_summary(cells: list[str]) -> bool:
    return cells[0].strip(" :").lower() in _SUMMARIES


class Scan:
    def __init__(self, table: Table, layout: Layout, hints: Hints) -> None:
        self._table = table
        self._layout = layout
        self._hints = hints
        self._width = len(table.names)
        self._readings = [(measure.position, measure.readings) for measure in layout.measures]
        self._max_rows = MAX_SAMPLES // len({measure.column.gpu for measure in layout.measures})
        self._numbers = array("d")
        self._codes: dict[tuple[str, ...], int] = {}
        self._rows = 0
        self._header: list[str] | None = None
        self.skipped = 0
        self._first_skipped = ""
        self.identities: list[tuple[str, ...]] = []
        self.header_at = array("q")  # how many rows of data came before each header

    def run(self, rows: Iterable[Row]) -> Floats:
        """A row for each line of data: its measures, its identity's number, and `Clock.read`."""
        before: list[str] = []
        held: Row | None = None  # the last row alone may be cut off, so each waits for the next
        for row in rows:
            if any(row[1]):
                if held and self._take(*held):
                    before = held[1]
                held = row
        if held:
            self._take_last(*held, before)
        if self.skipped:
            self._table.notes.append(
                f"left out {self.skipped} {self._table.row_word}(s) without usable data, "
                f"the first being {self._first_skipped}"
            )
        if not self._rows:
            raise ColoError("it has no samples; check that the logger was running")
        return np.frombuffer(self._numbers).reshape(self._rows, -1)

    def _take(self, line: int, cells: list[str]) -> bool:
        if cells == self._header:
            self.header_at.append(self._rows)
            return False
        try:
            self._append(cells)
        except BadCell as fault:
            self._set_aside(line, cells, str(fault))
            return False
        return True

    def _take_last(self, line: int, cells: list[str], before: list[str]) -> None:
        is_short = len(cells) < self._width and looks_like_data(cells)
        if before and (is_short or (self._table.may_be_cut and _ends_early(cells, before))):
            self._table.notes.append(f"left out line {line}, the last, which is cut off")
        else:
            self._take(line, cells)

    def _append(self, cells: list[str]) -> None:
        if len(cells) != self._width and fit(cells, self._width) is None:
            raise BadCell(f"it has {len(cells)} cells where {self._width} are expected")
        if not cells[0][:1].isdigit() and (cells[0].startswith("#") or _is_summary(cells)):
            raise BadCell("it is not a sample")
        layout = self._layout
        numbers = []
        try:
            for at, readings in self._readings:
                numbers.append(readings[cells[at]])
            stamp: tuple[float, ...] = ()
            if layout.clock:
                at = layout.time[-1]
                date = cells[layout.time[0]] + " " if len(layout.time) > 1 else ""
                stamp = layout.clock.read(date + cells[at])
        except BadCell as fault:
            name = self._table.names[at].strip()
            raise BadCell(f"{name} is {cells[at].strip()[:40]!r}: {fault}") from None
        numbers.append(self._identify(cells) if layout.identity else 0)
        numbers += stamp
        self._numbers.fromlist(numbers)
        self._rows += 1
        if self._rows > self._max_rows:
            raise ColoError(f"it has more than {MAX_SAMPLES:,} samples; import a part of it")

    def _identify(self, cells: list[str]) -> int:
        written = tuple([cells[at] for at in self._layout.identity])
        if written not in self._codes:
            if len(self.identities) >= MAX_GPUS or len(self._codes) > 8 * MAX_GPUS:
                raise ColoError(f"it names more than {MAX_GPUS} GPUs or runs; import one job's")
            tidy = tuple(re.sub(r"^(\d+)[.,]0+$", r"\1", cell.strip()) for cell in written)
            folded = tuple(clean(cell).rstrip(".") for cell in tidy)
            if folded not in self._codes:
                self._codes[folded] = len(self.identities)
                self.identities.append(tidy)
            self._codes[written] = self._codes[folded]
        return self._codes[written]

    def _set_aside(self, line: int, cells: list[str], fault: str) -> None:
        where = f"{self._table.row_word} {line}"
        if line == self._table.header_line:
            self._header = cells
            self.header_at.append(self._rows)
        elif line < self._table.header_line or not "".join(cells).strip(" -=:|+`\t"):
            return
        elif self._runs_into_header(cells):
            self._skip(where, cells)  # a logger was killed in mid-line, and the next one appended
        elif self._header and self._is_header(cells):
            if _meaning(cells) != _meaning(self._header):
                raise ColoError(f"{where}: the columns change here; split the file and import each")
            self.header_at.append(self._rows)
        elif cells[0].lstrip().startswith("#"):
            return
        elif self._is_damaged_sample(cells) and not self._hints.skip_bad_lines:
            raise ColoError(f"{where}: {fault}; mend it, or add --skip-bad-lines")
        else:
            self._skip(where, cells)

    def _skip(self, where: str, cells: list[str]) -> None:
        self.skipped += 1
        self._first_skipped = self._first_skipped or f"{where} ({','.join(cells)[:40]})"

    def _runs_into_header(self, cells: list[str]) -> bool:
        header = "".join(self._header or ())
        return bool(header) and looks_like_data(cells) and "".join(cells).endswith(header)

    def _is_header(self, cells: list[str]) -> bool:
        is_title = len(cells) == 1 and self._width > 1
        return not is_title and any(measures_gpu(recognize(cell)) for cell in cells)

    def _is_damaged_sample(self, cells: list[str]) -> bool:
        if not looks_like_data(cells):
            return False
        return len(cells) >= self._width or bool(_STARTS_AS_DATA.match(cells[0]))


def _meaning(header: list[str]) -> list[tuple[int, Column]]:
    return [(at, column) for at, name in enumerate(header) if (column := recognize(name))]


def _ends_early(cells: list[str], before: list[str]) -> bool:
    """Whether a line's last cell lacks the end that the line before has."""
    last, model = cells[-1].strip(), before[-1].strip()
    if not last or (last.startswith("[") and not last.endswith("]")):
        return bool(model)
    if ":" in model:
        return len(last) < len(model)
    quantity, expected = split_unit(last), split_unit(model)
    if quantity is None or expected is None:
        return False
    unit, expected_unit = quantity[1] or "", expected[1] or ""
    return unit != expected_unit and expected_unit.startswith(unit)
