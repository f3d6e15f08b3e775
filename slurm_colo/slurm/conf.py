"""Slurm's Key=Value files, as Slurm reads them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_PAIR = re.compile(r'([\w.]+)\s*=\s*("[^"]*"|\S*)')


def lists(value: str, item: str) -> bool:
    """Slurm takes a plugin's name with its kind too, as in job_submit/lua."""
    items = value.lower().split(",")
    return item.lower() in (re.sub("^(job_submit|cli_filter)/", "", each) for each in items)


class Pairs:
    """A line's keys, which Slurm reads in any case, and their values."""

    def __init__(self, text: str = "") -> None:
        self._pairs = {pair[1].lower(): (pair[1], pair[2]) for pair in _PAIR.finditer(text)}

    def __getitem__(self, key: str) -> str:
        return self._pairs.get(key.lower(), ("", ""))[1].strip('"')

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._pairs

    def __str__(self) -> str:
        return " ".join(map("=".join, self._pairs.values()))

    @property
    def kind(self) -> str:
        return next(iter(self._pairs), "")

    def items(self, key: str) -> list[str]:
        return [item for item in self[key].split(",") if item]

    def number(self, *keys: str) -> int:
        """Of the first of these keys that has one, or else 0."""
        return next((int(self[key]) for key in keys if self[key].isdecimal()), 0)

    def changed(self, changes: Mapping[str, str | None]) -> "Pairs":
        """None drops a key."""
        result = Pairs(str(self))
        for key, value in changes.items():
            if value is None:
                result._pairs.pop(key.lower(), None)
            else:
                written = value if re.fullmatch(r"\S+", value) else f'"{value}"'
                result._pairs[key.lower()] = key, written
        return result


def statements(lines: Iterable[str]) -> Iterator[tuple[list[str], str]]:
    """Each one's lines, several if a backslash continues it, and its text without comments."""
    source: list[str] = []
    joined = ""
    for line in lines:
        source.append(line)
        joined += re.split(r"(?<!\\)#", line)[0].rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        else:
            yield source, joined
            source, joined = [], ""
    if source:
        yield source, joined


def included(statement: str) -> str | None:
    match = re.match(r"\s*include\s+(\S+)", statement, re.I)
    return match[1] if match else None


def read_statements(path: Path) -> Iterator[str]:
    """Of a file and those that it includes. A missing file has none."""
    with suppress(OSError):
        for _, text in statements(path.read_text(errors="replace").split("\n")):
            if other := included(text):
                yield from read_statements(path.parent / other)
            else:
                yield text
