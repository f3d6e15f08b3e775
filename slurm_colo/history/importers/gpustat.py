"""What `gpustat` prints, as text or with --json."""

import re
from collections.abc import Iterator

from slurm_colo.history.importers import json_text
from slurm_colo.history.importers.delimited import MAX_LINE
from slurm_colo.history.importers.log import Row, Table
from slurm_colo.history.importers.smi_table import CTIME, NAMES
from slurm_colo.history.importers.source import Source

_LINE = re.compile(
    r"\[ ?(\d+)\] [^|]+\|[^|]*?C,"
    r"(?: *(?:\d+|\?\?) %,)?"  # the fan's speed, with -F or -a
    r" *(\d+|\?\?) %(?: \([^|]*)?(?:,[^|%]*W)? *\| *(\S+) /"
)


def read_json(source: Source) -> Table | None:
    first = next(json_text.values(source, []), None)
    if not (isinstance(first, dict) and {"query_time", "gpus"} <= first.keys()):
        return None
    notes: list[str] = []
    rows = (
        [json_text.cell(each) for each in (query.get("query_time"), query.get("hostname"))]
        + [json_text.cell(gpu.get(name)) for name in NAMES[1:]]
        for query in json_text.values(source, notes)
        if isinstance(query, dict) and isinstance(query.get("gpus"), list)
        for gpu in query["gpus"]
        if isinstance(gpu, dict)
    )
    return Table([NAMES[0], "host", *NAMES[1:]], enumerate(rows, 1), row_word="sample", notes=notes)


def read(source: Source) -> Table | None:
    return Table(NAMES, _rows(source)) if any(map(_LINE.search, source.head)) else None


def _rows(source: Source) -> Iterator[Row]:
    stamp = ""
    for number, line in enumerate(source.lines(MAX_LINE), 1):
        if gpu := _LINE.search(line):
            yield number, [stamp, *gpu.groups()]
        elif found := CTIME.search(line):
            stamp = found[0]
