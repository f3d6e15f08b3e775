"""Names the columns of a log without a header, where units and ranges leave little doubt."""

import re
from collections import Counter

import numpy as np

from slurm_colo.history.importers.cells import MEMORY_UNITS, BadCell, split_unit, to_float
from slurm_colo.history.importers.clock import EARLIEST_UNIX_S
from slurm_colo.history.importers.layout import COLUMNS_ADVICE, MAX_GPUS_IN_HOST
from slurm_colo.history.importers.log import Floats
from slurm_colo.model import ColoError

_TEXT_COLUMNS = {
    "uuid": re.compile(r"(GPU|MIG)-[0-9a-f-]+"),
    "pci.bus_id": re.compile(r"[0-9A-Fa-f]{4,8}:\w\w:\w\w\.\d"),
    "timestamp": re.compile(r".*\d:\d\d.*"),
    "date": re.compile(r"\d+([-/.])\d+\1\d{4}|\d{4}([-/.])\d+\2\d+"),
}
# What nvidia-smi gives as memory.total for common GPUs, where that is not a whole GiB.
_TOTALS_MIB = {15109, 16160, 23028, 24564, 32510, 40536, 46068, 49140, 81251, 81559, 143771}


def guess_names(rows: list[list[str]], decimal: str | None) -> list[str]:
    """The name of each column, as --columns would give it."""
    names = ["-"] * len(rows[0])
    by_unit: dict[str | None, dict[int, Floats]] = {"%": {}, "mib": {}, None: {}}
    for at, cells in enumerate(zip(*rows, strict=True)):
        unit, values = _quantities(cells, decimal)
        name = _text_name(cells) or (None if unit else _counter_name(values))
        if name and name not in names:
            names[at] = name
        elif not name and (unit or not np.isnan(values).all()):
            by_unit.get("mib" if unit in MEMORY_UNITS else unit, {})[at] = values
    percents, sizes = by_unit["%"], by_unit["mib"]
    if not percents and not sizes:  # nounits: power has decimals, the rest is whole
        whole = {at: values for at, values in by_unit[None].items() if not np.nansum(values % 1)}
        sizes = {at: values for at, values in whole.items() if np.nanmax(values) > 100}
        percents = {at: values for at, values in whole.items() if at not in sizes}
        if len(percents) != 1:
            raise _unclear("no units are given", "utilization", percents or by_unit[None])
    util = None
    if percents:
        at = _utilization(percents)
        names[at], util = "utilization.gpu", percents[at]
    if sizes:
        names[_memory_used(sizes, util)] = "memory.used"
    return names


def _quantities(cells: tuple[str, ...], decimal: str | None) -> tuple[str | None, Floats]:
    """The column's usual unit, and its numbers."""
    numbers: dict[str, float] = {}
    units: Counter[str | None] = Counter()
    for cell, count in Counter(cells).items():
        if quantity := split_unit(cell):
            try:
                numbers[cell] = to_float(quantity[0], decimal)
            except BadCell as fault:
                if quantity[1] in ("%", *MEMORY_UNITS):  # else another column might be taken for it
                    raise ColoError(f"a cell is {cell.strip()[:40]!r}: {fault}") from None
                continue
            units[quantity[1]] += count
    unit = units.most_common(1)[0][0] if units else None
    return unit, np.array([numbers.get(cell, np.nan) for cell in cells])


def _text_name(cells: tuple[str, ...]) -> str | None:
    cell = cells[len(cells) // 2].strip()
    return next((name for name, form in _TEXT_COLUMNS.items() if form.fullmatch(cell)), None)


def _counter_name(values: Floats) -> str | None:
    """Recognize Unix time, and GPU indexes that go round in order."""
    if np.isnan(values).any():
        return None
    if values.min() > EARLIEST_UNIX_S and (np.diff(values) >= 0).all() and np.ptp(values):
        return "timestamp"
    indexes = np.unique(values)
    if indexes[0] < 0 or indexes[-1] >= MAX_GPUS_IN_HOST or (indexes % 1).any():
        return None
    if len(indexes) == 1:
        return "-"  # a lone GPU's index, or a setting that several share
    in_order = np.diff(np.searchsorted(indexes, values)) % len(indexes) == 1
    return "index" if in_order.mean() > 0.9 else None


def _utilization(percents: dict[int, Floats]) -> int:
    """Queries put utilization.gpu before utilization.memory, and it is the higher of the two."""
    first, *others = percents
    for statistic in (np.nanmean, np.nanmax):
        if any(statistic(percents[at]) > statistic(percents[first]) for at in others):
            raise _unclear("several columns are percentages", "utilization.gpu", percents)
    return first


def _memory_used(sizes: dict[int, Floats], util: Floats | None) -> int:
    """Tell memory.used from memory.total, which is constant, and memory.free, its mirror."""
    largest = max(sizes, key=lambda at: np.nanmean(sizes[at]))
    peak = np.nanmax(sizes[largest])
    varying = [at for at, values in sizes.items() if np.nanmin(values) < np.nanmax(values)]
    is_total = largest not in varying and (peak in _TOTALS_MIB or (peak > 4096 and not peak % 1024))
    left = varying or [at for at in sizes if not (at == largest and is_total and len(sizes) > 1)]
    trends = {at: _trend(sizes[at], util) for at in left}
    if len(left) == 1 and trends[left[0]] >= -0.05 * np.nanmax(sizes[left[0]]):
        return left[0]
    rising = [at for at in left if trends[at] > 0]
    if len(left) == 2 and len(rising) == 1 and min(trends.values()) < 0:
        return rising[0]
    raise _unclear("memory may be used, free or total", "memory.used", sizes)


def _trend(memory: Floats, util: Floats | None) -> float:
    """Above zero if there is more of this memory while the GPU works than while it rests."""
    if util is None:
        return 0
    known = ~np.isnan(memory)
    busy, idle = memory[known & (util > 0)], memory[known & (util == 0)]
    return float(busy.mean() - idle.mean()) if busy.size and idle.size else 0


def _unclear(cause: str, name: str, candidates: dict[int, Floats]) -> ColoError:
    which = ", ".join(str(at + 1) for at in candidates)
    doubt = f"{name} could be column {which}" if which else f"nothing looks like {name}"
    return ColoError(f"it has no header, and {cause}: {doubt}; {COLUMNS_ADVICE}")
