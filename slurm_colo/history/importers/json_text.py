"""JSON as one document, as several in a row, or as one record on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

MAX_DOCUMENT_MIB = 32  # parsed, it takes about ten times that
_MAX_CHARS = MAX_DOCUMENT_MIB << 20
_START = re.compile(r'(?:\[\s*)?\{\s*["}]')
_SPACE = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def recognizes(source: Source) -> bool:
    return bool(_START.match("".join(_content(iter(source.head[:10]))).lstrip()))


def values(source: Source, notes: list[str]) -> Iterator[Any]:
    """The top-level values, with a list's items in its place. Numbers stay text."""
    lines = enumerate(_content(source.lines(_MAX_CHARS + 1)), 1)
    complete = 0
    for number, line in lines:
        try:
            found = _decode(line)
        except json.JSONDecodeError:
            rest = _join(line, (text for _, text in lines))
            is_unfinished = source.may_be_cut or not line.rstrip().endswith("}")
            if complete and is_unfinished and rest.strip() == line.strip():
                notes.append(f"left out line {number}, the last, which is cut off")
                return
            try:
                found = _decode(rest)
            except json.JSONDecodeError as error:
                raise ColoError(
                    f"line {number + error.lineno - 1}: broken JSON ({error.msg}); "
                    "mend it or save the file again"
                ) from error
        complete += len(found)
        yield from found


def _content(lines: Iterator[str]) -> Iterator[str]:
    """Blank out the fences and comments that come along from a chat or an editor."""
    return ("\n" if line.lstrip().startswith(("```", "//", "#")) else line for line in lines)


def _join(first: str, others: Iterator[str]) -> str:
    text = first
    for line in others:
        text += line
        if len(text) > _MAX_CHARS:
            break
    return text


def _decode(text: str) -> list[Any]:
    if len(text) > _MAX_CHARS:
        raise ColoError(
            f"it is not JSON Lines, and a JSON document may have {MAX_DOCUMENT_MIB} MiB; "
            "query fewer GPUs or a larger step, or write one whole record on each line"
        )
    found: list[Any] = []
    at = 0
    while (gap := _SPACE.match(text, at)) and gap.end() < len(text):
        try:
            value, at = _DECODER.raw_decode(text, gap.end())
        except RecursionError:
            raise ColoError("its JSON is nested too deeply; is it a GPU log?") from None
        found += value if isinstance(value, list) else [value]
    return found


def cell(value: Any) -> str:
    return "" if value is None else str(value)
