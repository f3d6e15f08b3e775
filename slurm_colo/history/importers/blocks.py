"""Blocks of nvidia-smi's CSV between lines of `date` or `time`, as a shell loop writes them."""

import re
from collections.abc import Iterator

from slurm_colo.history.importers.delimited import MAX_LINE
from slurm_colo.history.importers.log import Row, Table
from slurm_colo.history.importers.source import Source

_HEADER = re.compile(r"(?:[\w.]+(?: \[\S+\])?(?:, |\s*$))+")
_STAMP = re.compile(r"[^\d,]{0,20}((?:[\w/.+-]+,?[ T]+){0,4}\d?\d:\d\d[\w:.,+ -]{0,30})\W*")
_DATE = re.compile(r"\s*(?:[A-Za-z]{3} )?(\d{1,4}[-/.]\d\d?[-/.]\d{1,4})\s*")


def read(source: Source) -> Table | None:
    lines = [line.strip() for line in source.head]
    at = next((n for n, line in enumerate(lines) if _is_header(line)), 0)
    if "timestamp" in "".join(lines[at : at + 1]) or not any(map(_stamp, lines[:at])):
        return None
    if not any(map(_stamp, lines[at:])):  # then it was a title
        return None
    names = lines[at].split(", ")
    return Table(
        ["timestamp", "-" if "index" in names else "index", *names],
        _rows(source, lines[at]),
        may_be_cut=source.may_be_cut,
    )


def _is_header(line: str) -> bool:
    return ("utilization.gpu" in line or "memory.used" in line) and bool(_HEADER.fullmatch(line))


def _stamp(line: str) -> str | None:
    found = _STAMP.fullmatch(line) if line.count(", ") < 2 and "%" not in line else None
    return found and found[0].strip(" =#-*[]")


def _rows(source: Source, header: str) -> Iterator[Row]:
    date, stamp, commas = "", "", header.count(", ")
    index = 0  # each block lists the GPUs in order
    for number, raw in enumerate(source.lines(MAX_LINE), 1):
        line = raw.strip()
        if found := _DATE.fullmatch(line):
            date = f"{found[1]} "
        elif found_stamp := _stamp(line):
            stamp, index = date + found_stamp, 0
        elif line == header:
            index = 0
        elif line.count(", ") == commas and (commas or line[:1].isdecimal()):
            yield number, [stamp, str(index), *line.split(", ")]
            index += 1
