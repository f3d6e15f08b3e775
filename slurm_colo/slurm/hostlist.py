"""Slurm's host lists, such as gpu[01-04,07],login."""

import itertools
import math
import re
from collections.abc import Iterable

from slurm_colo.model import ColoError

NODE_LIST = "a list of nodes; write n1,n2 or n[01-04]"

_SPAN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_ITEM = re.compile(rf"(?:[^,\s\[\]]|\[{_SPAN}(?:,{_SPAN})*\])+")
_MOST_IN_RANGE = 65536  # Slurm's own limit
_MOST_NAMES = 100_000


def expand(hostlist: str, form: str = NODE_LIST) -> list[str]:
    """`form` is what the error says that it is not."""
    if _ITEM.sub("", hostlist).strip(", "):
        raise ColoError(f"{hostlist!r} is not {form}")
    names: list[str] = []
    for item in _ITEM.findall(hostlist):
        parts = re.split(r"\[(.*?)\]", item)
        spans = [[_span(text) for text in part.split(",")] for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in each) for each in spans)
        if len(names) + count > _MOST_NAMES:
            raise ColoError(f"{hostlist!r} has over {_MOST_NAMES} members; give fewer")
        choices = [[part] for part in parts]
        choices[1::2] = [[f"{n:0{width}}" for ns, width in each for n in ns] for each in spans]
        names += map("".join, itertools.product(*choices))
    return names


def _span(text: str) -> tuple[range, int]:
    """The numbers of a range such as 01-04, and how many digits they are padded to."""
    first, _, last = text.partition("-")
    numbers = range(int(first), int(last or first) + 1)
    if not numbers:
        raise ColoError(f"the range {text} runs backwards; write {last}-{first}")
    if len(numbers) > _MOST_IN_RANGE:
        raise ColoError(f"the range {text} has over {_MOST_IN_RANGE} members; give fewer")
    return numbers, len(first)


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
