"""The lines that `sacct --parsable2` prints, as rows. Only those that mention a gres are read."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, islice

from slurm_colo.model import ColoError
from slurm_colo.slurm.commands import stream
from slurm_colo.tables.table import column_names
from slurm_colo.tables.text import delimiter_of

# Users' text comes last, since sacct does not escape it.
FIELDS = (
    "JobID,JobIDRaw,UID,Start,ElapsedRaw,NTasks,AllocTRES,TRESUsageInAve,TRESUsageInMax,"
    "JobName,WorkDir,SubmitLine"
)
COMMAND = f"sacct --allusers --duplicates --parsable2 --starttime=now-14days --format={FIELDS}"

Row = dict[str, str]

_HEADER = re.compile(r'(?:^|[|;,\t "])JobID(?:$|[|;,\s"])', re.IGNORECASE)
_JSON = re.compile(r'"(?:plugin|data_parser|Slurm|slurm|meta)"\s*:')
_TITLE_LINES = 300
_MOST_EXTRA_BARS = 40
_TEXT = {"jobname", "workdir", "submitline", "constraints", "comment", "admincomment", "extra"}
_TRES = r"(?:[^|]*=[^|]*)?"
_CELLS = {"alloctres": _TRES, "tresusageinave": _TRES, "elapsedraw": r"\d*", "uid": r"\d*"}
_CELLS |= {"elapsed": r"[\d:-]*", "ntasks": r"\d*"}


def ask(since: datetime) -> Iterator[str]:
    start = f"--starttime={since:%Y-%m-%dT%H:%M:%S}"
    return stream(*(start if word.startswith("--starttime") else word for word in COMMAND.split()))


def recognizes(head: Sequence[str]) -> bool:
    """From its first lines. It raises for sacct's JSON."""
    start = "".join(head[:40])[:4000]
    if start.lstrip().startswith("{") and _JSON.search(start) and "slurm-colo" not in start[:80]:
        raise ColoError(f"it is Slurm's JSON, which is not read; save the output of `{COMMAND}`")
    return any(map(_is_header, head))


def _is_header(line: str) -> bool:
    return bool(_HEADER.search(line)) and "tres" in line.lower()


def rows(lines: Iterable[str], unreadable: Callable[[str], object]) -> Iterator[Row]:
    """By lower-case column name. `unreadable` is given each line that has GPUs but is no row."""
    lines = iter(lines)
    top = list(islice(lines, _TITLE_LINES))
    at = next((at for at, line in enumerate(top) if _is_header(line)), 0)
    mark = delimiter_of(top[at : at + 1]) or "|"  # the rows have commas in their cells
    names = column_names("".join(top[at : at + 1]), mark)
    if len(names) < 2:
        raise ColoError(f"sacct cuts its columns short without --parsable2; use `{COMMAND}`")
    rest = chain(top[at + 1 :], lines)
    if mark == "|" and '"' not in top[at]:
        split: Iterable[list[str]] = map(_splitter(names), (e for e in rest if "gres/" in e))
    else:  # a spreadsheet's, which quotes cells
        split = csv.reader(rest, delimiter=mark, skipinitialspace=True)
    tidy = mark != "|" or " " in top[at].strip()
    least = max(
        (place for place, name in enumerate(names) if name not in _TEXT and name), default=0
    )
    try:
        for cells in split:
            if len(cells) > least:
                yield dict(zip(names, map(str.strip, cells) if tidy else cells, strict=False))
            elif any("gres/gpu=" in cell for cell in cells):
                unreadable(mark.join(cells))
    except csv.Error as error:
        raise ColoError(f"it is not CSV text ({error}); use sacct's own output") from error


def _splitter(names: Sequence[str]) -> Callable[[str], list[str]]:
    """A | in a user's text is told from a separator by what the other columns must hold."""
    cells = ("(.*?)" if name in _TEXT else f"({_CELLS.get(name, '[^|]*')})" for name in names)
    pattern, width = re.compile(r"\|".join(cells)), len(names)

    def split(line: str) -> list[str]:
        found = (line := line.rstrip("\r\n")).split("|")
        if len(found) <= width:
            return found
        last = "|".join(found[: width + _MOST_EXTRA_BARS])
        return list(match.groups()) if (match := pattern.fullmatch(last)) else [line]

    return split
