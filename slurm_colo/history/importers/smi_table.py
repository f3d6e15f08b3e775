"""The table that plain `nvidia-smi` draws, again and again."""

import re
from collections.abc import Iterator

from slurm_colo.history.importers.delimited import MAX_LINE
from slurm_colo.history.importers.log import Row, Table
from slurm_colo.history.importers.source import Source

NAMES = ["timestamp", "index", "utilization.gpu", "memory.used"]
CTIME = re.compile(r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}")
_GPU = re.compile(r"\| +(\d+) +\S[^|]*\| *[\dA-Fa-f:.]+ +O(?:n|ff) *\|")
_USE = re.compile(r"\|[^|]*\| *(\S+|Not Supported) */[^|]*\| *(\S+)")


def read(source: Source) -> Table | None:
    if any("| NVIDIA-SMI " in line for line in source.head) and not any(
        "utilization.gpu" in line or "memory.used" in line for line in source.head
    ):
        return Table(NAMES, _rows(source))
    return None


def _rows(source: Source) -> Iterator[Row]:
    stamp, gpu = "", None
    for number, line in enumerate(source.lines(MAX_LINE), 1):
        if gpu and (use := _USE.search(line)) and line.rstrip().endswith("|"):
            yield number, [stamp, gpu[1], use[2], use[1]]
        elif found := CTIME.search(line):
            stamp = found[0]
        gpu = _GPU.search(line)
