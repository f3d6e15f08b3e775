"""From a table of text to each GPU's samples, in percent and MiB."""

import re
from collections import defaultdict
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from slurm_colo.history.importers.cells import BLANK, MAX_MEM_MIB, PERCENT_UNITS
from slurm_colo.history.importers.columns import Kind
from slurm_colo.history.importers.interleaved import split_turns
from slurm_colo.history.importers.layout import Layout, Measure, find_layout
from slurm_colo.history.importers.log import Floats, Hints, Table, Trace
from slurm_colo.history.importers.scan import Scan, fit, looks_like_data
from slurm_colo.model import ColoError

_SAMPLE_ROWS = 500


def read_table(table: Table, hints: Hints) -> list[Trace]:
    start = list(islice(table.rows, _SAMPLE_ROWS))
    fitted = (fit(cells, len(table.names)) for line, cells in start if line > table.header_line)
    sample = [row for row in fitted if row and looks_like_data(row)]
    layout = find_layout(table, sample, hints)
    scan = Scan(table, layout, hints)
    numbers = scan.run(chain(start, table.rows))
    count = len(layout.measures)
    times = None
    if layout.clock:
        times = layout.clock.resolve(numbers[:, -2], numbers[:, -1], table.notes)
    wholes = _convert(layout, numbers, hints, table.notes)
    traces = []
    for code, label in enumerate(_labels(scan.identities) or [""]):
        for whole, present in wholes:
            rows = present & (numbers[:, count] == code)
            if not rows.any():
                continue
            gpu = "/".join(filter(None, (label, whole.gpu)))
            time_s = None if times is None else _without_holes(times[rows])
            trace = Trace(gpu, whole.util_pct[rows], whole.mem_mib[rows], time_s, whole.own)
            if layout.names_gpu or whole.gpu:
                traces.append(trace)
            else:
                trace.gpu = label if len(scan.identities) > 1 else ""
                traces += split_turns(trace, scan.header_at, hints, table.notes)
    if not traces:
        raise ColoError("its GPU columns are empty; check that the logger could see a GPU")
    if all(trace.mean_util_pct is None and trace.peak_mem_mib is None for trace in traces):
        # A tool says "unknown" in a word or one dash. Blanks and rules come from a wrong layout.
        cells = (row[measure.position].strip() for row in sample for measure in layout.measures)
        if scan.skipped > len(numbers) or not any(cell == "-" or cell.strip("-") for cell in cells):
            raise ColoError(
                "its format is not one that can be read; docs/reference/log-formats.md lists those"
            )
    table.notes[:] = dict.fromkeys(table.notes)
    return sorted(traces, key=lambda trace: re.sub(r"\d+", lambda n: n[0].zfill(9), trace.gpu))


def _without_holes(time_s: Floats) -> Floats | None:
    """A sample without a time lies between its neighbours."""
    dated = np.flatnonzero(~np.isnan(time_s))
    if dated.size == len(time_s):
        return time_s
    step_s = np.ptp(time_s[dated]) / max(1, int(np.ptp(dated))) if dated.size else 0
    if not step_s:
        return None
    steady = np.arange(len(time_s)) * step_s  # carries the trend on past either end
    filled: Floats = steady + np.interp(np.arange(len(time_s)), dated, (time_s - steady)[dated])
    return filled


def _labels(identities: list[tuple[str, ...]]) -> list[str]:
    """The shortest names that tell the GPUs apart, such as 0 or node1/0."""
    kept = [0]
    for at in range(1, len(identities[0]) if identities else 0):
        distinct = len({tuple(each[i] for i in kept) for each in identities})
        if len({tuple(each[i] for i in (*kept, at)) for each in identities}) > distinct:
            kept.insert(0, at)
    return ["/".join(each[at] for at in kept) for each in identities]


def _convert(
    layout: Layout, numbers: Floats, hints: Hints, notes: list[str]
) -> list[tuple[Trace, NDArray[np.bool_]]]:
    """Each set of columns over all rows, with the rows in which it has a sample."""
    blank = numbers == BLANK
    numbers[blank] = np.nan
    _settle_units(layout.measures, numbers, hints, notes)
    sets: dict[str | None, dict[Kind, int]] = defaultdict(dict)
    for at, measure in enumerate(layout.measures):
        sets[measure.column.gpu][measure.column.kind] = at
    unknown = np.broadcast_to(np.nan, len(numbers))
    wholes = []
    for gpu, kinds in sets.items():
        values = {kind: numbers[:, at] for kind, at in kinds.items()}
        used = layout.measures[kinds[Kind.USED]] if Kind.USED in kinds else None
        memory = _memory_used(values, used, hints, notes)
        util = values.get(Kind.UTIL, unknown)
        whole = Trace(
            gpu or "", util, unknown if memory is None else memory, None, gpu in layout.own_gpus
        )
        # Loggers with columns for each GPU leave them empty in rows about the disk or the network.
        absent = blank[:, list(kinds.values())].all(axis=1) & bool(gpu)
        wholes.append((whole, ~absent))
    return wholes


def _memory_used(
    values: dict[Kind, Floats], used: Measure | None, hints: Hints, notes: list[str]
) -> Floats | None:
    if used and used.readings.units is not PERCENT_UNITS:
        return values[Kind.USED]
    if not used and Kind.FREE not in values:
        return None
    total = hints.gpu_mem_mib or values.get(Kind.TOTAL)
    if total is None:
        what = "the share in use" if used else "how much was free"
        notes.append(f"memory is unknown: the log has only {what}; add --gpu-mem, such as 80G")
        return None
    if used:
        return values[Kind.USED] * total / 100
    if (values[Kind.FREE] > total).any():
        raise ColoError("more memory is free than the GPU has; check --gpu-mem")
    return total - values[Kind.FREE]


def _settle_units(measures: list[Measure], numbers: Floats, hints: Hints, notes: list[str]) -> None:
    """Scale the columns that state no unit, judging all GPUs' columns of a kind together."""
    for kind in dict.fromkeys(measure.column.kind for measure in measures):
        found = [at for at, measure in enumerate(measures) if measure.column.kind is kind]
        bare = [at for at in found if measures[at].readings.unit is None]
        first = measures[(bare or found)[0]]
        values = numbers[:, bare or found]
        peak = float(np.nanmax(values, initial=0))
        is_whole = not np.nansum(values % 1)
        name = first.name.strip()
        if peak and bare:
            settle = _util_scale if kind is Kind.UTIL else _memory_scale
            numbers[:, bare] *= settle(name, peak, is_whole, notes)
        elif name.startswith("utilization.gpu") and peak <= 1 and not (is_whole or hints.util_unit):
            # nvidia-smi writes whole numbers, and a spreadsheet turns 85 % into 0.85.
            raise _unclear_util(name)


def _unclear_util(name: str) -> ColoError:
    return ColoError(
        f"{name} never exceeds 1, which may mean 1% or 100%; add --util-unit percent or fraction"
    )


def _util_scale(name: str, peak: float, is_whole: bool, notes: list[str]) -> float:
    if peak > 1:
        return 1
    if is_whole:
        raise _unclear_util(name)
    notes.append(f"{name} stays within 0 to 1: read as a fraction; if not, add --util-unit percent")
    return 100


def _memory_scale(name: str, peak: float, is_whole: bool, notes: list[str]) -> float:
    # Under 300 it could be GiB or percent; between MiB's range and 256 Mi, KiB or bytes.
    if (100 if is_whole else 300) < peak <= MAX_MEM_MIB / 8:
        unit, scale = "MiB", 1.0
    elif peak > 2**28:
        unit, scale = "bytes", 2.0**-20
    else:
        raise ColoError(
            f"{name} has no unit, and its peak of {peak:g} fits several; "
            "add --mem-unit MiB, GiB, KiB, bytes, percent or fraction"
        )
    notes.append(f"{name} has no unit: read as {unit}; if it is not, add --mem-unit")
    return scale
