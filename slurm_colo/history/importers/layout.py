"""Which of a table's columns to read, and in what units."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from slurm_colo.history.importers.cells import (
    MEMORY_UNITS,
    PERCENT_UNITS,
    BadCell,
    Readings,
    is_unknown,
    split_unit,
)
from slurm_colo.history.importers.clock import Clock
from slurm_colo.history.importers.columns import Column, Kind, measures_gpu, recognize
from slurm_colo.history.importers.log import Hints, Table
from slurm_colo.model import ColoError

COLUMNS_ADVICE = (
    "name all columns in order with --columns, such as --columns time,index,util,-,memory.used "
    "(- skips one)"
)
MAX_GPUS_IN_HOST = 16
_MEASURES = (Kind.UTIL, Kind.USED, Kind.FREE, Kind.TOTAL)


@dataclass
class Measure:
    position: int
    name: str
    column: Column
    readings: Readings


@dataclass
class Layout:
    measures: list[Measure]
    identity: list[int]  # the columns that tell GPUs apart, the best label first
    names_gpu: bool  # false if they name only a host or a run
    own_gpus: set[str | None]
    clock: Clock | None = None
    time: list[int] = field(default_factory=list)  # one column, or a date and a time


def find_layout(table: Table, sample: list[list[str]], hints: Hints) -> Layout:
    """`sample` holds the first rows of data."""
    columns = {at: column for at, name in enumerate(table.names) if (column := recognize(name))}
    if not any(map(measures_gpu, columns.values())):
        raise ColoError(
            f"no column of GPU utilization or memory used among {', '.join(table.names):.200}; "
            f"remove any title and save it as CSV, or {COLUMNS_ADVICE}"
        )
    cells = {at: [row[at] for row in sample] for at in columns}
    _check_vague_names(table, columns, cells)
    decimal = hints.decimal or table.decimal
    measures = [
        Measure(at, table.names[at], columns[at], _readings(columns[at], cells[at], decimal, hints))
        for at in _choose_measures(table.names, columns, cells)
    ]
    identity = _identity(table.names, columns, cells)
    layout = Layout(
        measures,
        identity,
        any(columns[at].kind is not Kind.GROUP for at in identity),
        {column.gpu for at, column in columns.items() if column.own and _has_reading(cells[at])},
    )
    _add_clock(layout, columns, sample, decimal, hints)
    table.notes += _passed_over(table.names, columns, {each.column.kind for each in measures})
    return layout


def _check_vague_names(
    table: Table, columns: dict[int, Column], cells: dict[int, list[str]]
) -> None:
    names = [name.strip().lower() for name in table.names]
    if "gpu" in names and not _of_kind(columns, Kind.UTIL):
        quantities = filter(None, map(split_unit, cells[names.index("gpu")]))
        if any(
            not digits.isdigit() or int(digits) >= MAX_GPUS_IN_HOST or unit
            for digits, unit in quantities
        ):
            raise ColoError(f"column gpu could be an index or utilization; {COLUMNS_ADVICE}")
    if any("cpu" in name for name in names):
        for at in _of_kind(columns, Kind.USED)[:1]:
            if not re.search(r"gpu|cuda|device|vram|fb|memory\.used", names[at]):
                raise ColoError(f"{table.names[at]} could be the host's memory; {COLUMNS_ADVICE}")


def _passed_over(names: list[str], columns: dict[int, Column], read: set[Kind]) -> list[str]:
    """Say so if something is missing although a column looks as if it might hold it."""
    notes = []
    strangers = [name for at, name in enumerate(names) if at not in columns]
    for kind, others, clue in (
        (Kind.UTIL, set(), "util|load|busy"),
        (Kind.USED, {Kind.FREE}, "mem(?!.*(temp|clock))|vram|[mg]ib"),
    ):
        if read & {kind, *others}:
            continue
        likely = [name for name in strangers if re.search(clue, name, re.IGNORECASE)]
        if likely:
            notes.append(f"{kind} is unknown: if it is {likely[0]}, {COLUMNS_ADVICE}")
        elif kind is Kind.USED and (busy := _of_kind(columns, Kind.BANDWIDTH)):
            notes.append(
                f"{kind} is unknown: {names[busy[0]]} is read as how busy memory was, not how full"
            )
    return notes


def _of_kind(columns: dict[int, Column], kind: Kind) -> list[int]:
    found = [at for at, column in columns.items() if column.kind is kind]
    return sorted(found, key=lambda at: columns[at].rank)


def _has_reading(cells: list[str]) -> bool:
    return not all(map(is_unknown, cells))


def _choose_measures(
    names: list[str], columns: dict[int, Column], cells: dict[int, list[str]]
) -> list[int]:
    """The best column of each kind for each GPU."""

    def merit(at: int) -> tuple[bool, bool, int]:
        is_share = columns[at].kind is Kind.USED and columns[at].unit in PERCENT_UNITS
        return not _has_reading(cells[at]), is_share, columns[at].rank

    rivals = defaultdict(list)
    # Beside columns for each GPU, the others are sums or the host's.
    numbered = any(column.gpu and measures_gpu(column) for column in columns.values())
    for at, column in columns.items():
        if column.kind in _MEASURES and bool(column.gpu) == numbered:
            rivals[column.gpu, column.kind].append(at)
    chosen = []
    for (_, kind), positions in rivals.items():
        best, *others = sorted(positions, key=merit)
        for other in others:
            if columns[other] == columns[best] and cells[other] != cells[best]:
                raise ColoError(
                    f"columns {best + 1} ({names[best]}) and {other + 1} ({names[other]}) could "
                    f"both be {kind}; {COLUMNS_ADVICE}"
                )
        chosen.append(best)
    return chosen


def _readings(column: Column, cells: list[str], decimal: str | None, hints: Hints) -> Readings:
    written = next((q[1] for q in map(split_unit, cells) if q and q[1]), None)
    if column.kind is Kind.UTIL:
        unit = hints.util_unit or column.unit or (written if written in PERCENT_UNITS else None)
        return Readings(PERCENT_UNITS, unit, decimal)
    unit = hints.mem_unit or column.unit or written
    if unit in PERCENT_UNITS and column.kind is Kind.USED:
        return Readings(PERCENT_UNITS, unit, decimal)
    if column.kind is not Kind.USED and unit in PERCENT_UNITS:
        unit = column.unit
    return Readings(MEMORY_UNITS, unit if unit in MEMORY_UNITS else None, decimal)


def _identity(
    names: list[str], columns: dict[int, Column], cells: dict[int, list[str]]
) -> list[int]:
    from_nvidia_smi = any(name.startswith(("utilization.", "memory.")) for name in names)

    def numbers_the_rows(at: int) -> bool:
        count = len(cells[at])
        could_be_one_round = count == 1 or (from_nvidia_smi and count <= MAX_GPUS_IN_HOST)
        is_vague = names[at].strip().lower() in ("index", "idx", "id")
        return is_vague and len(set(cells[at])) == count and not could_be_one_round

    indexes = [at for at in _of_kind(columns, Kind.INDEX) if not numbers_the_rows(at)]
    found = [*indexes[:1], *_of_kind(columns, Kind.GROUP), *_of_kind(columns, Kind.DEVICE)]
    return [at for at in found if _has_reading(cells[at])]


def _add_clock(
    layout: Layout,
    columns: dict[int, Column],
    sample: list[list[str]],
    decimal: str | None,
    hints: Hints,
) -> None:
    """Take the first time column that can be read."""
    times, dates = _of_kind(columns, Kind.TIME), _of_kind(columns, Kind.DATE)
    options = [[date, time] for date in dates[:1] for time in times[:1]]
    options += [[at] for at in times + dates]
    for positions in options:
        unit = columns[positions[-1]].unit
        stamps = [" ".join(row[at] for at in positions) for row in sample[:10]]
        if _mostly_readable(Clock(unit, decimal), stamps):
            layout.time, layout.clock = positions, Clock(unit, decimal)
            return
    if times and not hints.interval_s:  # reading it will name the line and the way out
        layout.time, layout.clock = times[:1], Clock(None, decimal)


def _mostly_readable(clock: Clock, stamps: list[str]) -> bool:
    readable = 0
    for stamp in stamps:
        try:
            clock.read(stamp)
        except BadCell:
            continue
        readable += not is_unknown(stamp)
    return 2 * readable > len(stamps)
