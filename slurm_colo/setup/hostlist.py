"""Slurm's host lists, such as gpu[01-04,07],login."""

import itertools
import re
from collections.abc import Iterable

from slurm_colo.model import ColoError

_ITEM = re.compile(r"(?:[^,\s\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+")
_MOST_IN_RANGE = 65536  # Slurm's own limit


def expand(hostlist: str) -> list[str]:
    if _ITEM.sub("", hostlist).strip(", "):
        raise ColoError(f"{hostlist!r} is not a list of nodes; write one such as gpu[01-04],gpu09")
    names: list[str] = []
    for item in _ITEM.findall(hostlist):
        parts = re.split(r"\[(.*?)\]", item)
        choices = [_numbers(part) if odd % 2 else [part] for odd, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        values = range(int(first), int(last or first) + 1)
        if not values or values.stop - values.start > _MOST_IN_RANGE:
            raise ColoError(f"[{span}] is not a range of nodes; write one such as [01-04]")
        numbers += [str(value).zfill(len(first)) for value in values]
    return numbers


def compress(names: Iterable[str]) -> str:
    """Keeps the order, on which lists such as NodeAddr depend."""
    groups: list[tuple[str, list[list[str]]]] = []
    for name in names:
        prefix = name.rstrip("0123456789")
        digits = name[len(prefix) :]
        if not (digits and groups and groups[-1][0] == prefix and groups[-1][1]):
            groups.append((prefix, [[digits, digits]] if digits else []))
            continue
        span = groups[-1][1][-1]
        if digits == str(int(span[1]) + 1).zfill(len(span[0])):
            span[1] = digits
        else:
            groups[-1][1].append([digits, digits])
    return ",".join(prefix + _brackets(spans) for prefix, spans in groups)


def _brackets(spans: list[list[str]]) -> str:
    text = ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
    return text if not text or text.isdecimal() else f"[{text}]"
