"""The aligned tables of `nvidia-smi dmon` and `dcgmi dmon`."""

import re
from collections.abc import Iterator

from slurm_colo.history.importers.columns import measures_gpu, recognize
from slurm_colo.history.importers.delimited import MAX_LINE, given_names
from slurm_colo.history.importers.log import Hints, Row, Table
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

_HEADER = re.compile(
    r"\s*#\s*(?:date[\s,]+)?(?:time[\s,]+)?(?:gpu|entity)\b(?:[\s,]+\w+)+\s*", re.I
)
_TOOL_COLUMNS = re.compile(r"\b(?:sm|fb|pwr|[mp]clk|Entity|GPUTL|GRACT|FBUSD)\b")
_UNIT_LINES = {"ID", "Id", "#Id", "#Idx", "#YYYYMMDD", "#HH:MM:SS"}


def read(source: Source, hints: Hints) -> Table | None:
    for line, text in enumerate(source.head, 1):
        if _HEADER.fullmatch(text) and _TOOL_COLUMNS.search(text):
            names = _names(text, hints)
            return Table(names, _rows(source), line, may_be_cut=source.may_be_cut)
    return None


def _names(header: str, hints: Hints) -> list[str]:
    names = [name.lstrip("#") for name in _split(header)]
    if hints.columns:
        return given_names(hints.columns, len(names))
    if "pid" in names:
        raise ColoError("it lists processes (nvidia-smi pmon); log with `nvidia-smi dmon -s um`")
    names = ["mem [%]" if name == "mem" else name for name in names]
    if not any(measures_gpu(recognize(name)) for name in names):
        raise ColoError(
            "it has neither utilization nor memory; log with `nvidia-smi dmon -s um -o DT` or "
            "`dcgmi dmon -e 203,252`, or pick another column with --columns"
        )
    return names


def _split(line: str) -> list[str]:
    cells = line.replace(",", " ").split()
    if len(cells) > 1 and cells[0] in ("#", "GPU-I", "GPU-CI"):
        return [cells[0] + cells[1], *cells[2:]]
    return cells[1:] if cells[:1] == ["GPU"] and len(cells) > 1 else cells


def _rows(source: Source) -> Iterator[Row]:
    for number, line in enumerate(source.lines(MAX_LINE), 1):
        cells = _split(line)
        if cells and cells[0] not in _UNIT_LINES:
            yield number, cells
