"""Slurm's Key=Value files, edited so that each edit can be taken back byte for byte.

A line of ours ends in a mark, and a line that it stands in for stays as a comment. Reading a file
undoes both, so setup always starts from what the site wrote.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.admin.setup.tree import Tree
from slurm_colo.model import ColoError

_MARK = " # colo setup"
_WAS = "#colo-was: "
_PAIR = re.compile(r'([\w.]+)\s*=\s*("[^"]*"|\S*)')
_RECORDS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")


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

    def changed(self, changes: Mapping[str, str | None]) -> "Pairs":
        """None drops a key."""
        result = Pairs(str(self))
        for key, value in changes.items():
            if value is None:
                result._pairs.pop(key.lower(), None)
            else:
                result._pairs[key.lower()] = (
                    key,
                    value if re.fullmatch(r"\S+", value) else f'"{value}"',
                )
        return result


@dataclass
class Line:
    source: list[str]  # several, if a backslash continues it
    text: str  # without comments
    pairs: Pairs
    _ours: list[str] = field(default_factory=list)
    _replaced: bool = False

    def replace(self, *lines: object) -> None:
        self._ours, self._replaced = list(map(str, lines)), True

    def follow_with(self, line: object) -> None:
        self._ours.append(str(line))

    def render(self) -> list[str]:
        theirs = [_WAS + line if self._replaced else line for line in self.source]
        return theirs + [line + _MARK for line in self._ours]


def _read_lines(text: str) -> Iterator[Line]:
    source: list[str] = []
    joined = ""
    for line in text.split("\n"):
        if not line.rstrip().endswith(_MARK):
            source.append(line.removeprefix(_WAS))
            joined += re.split(r"(?<!\\)#", source[-1])[0].rstrip()
            if joined.endswith("\\"):
                joined = joined[:-1]
            else:
                yield Line(source, joined, Pairs(joined))
                source, joined = [], ""
    if source:
        yield Line(source, joined, Pairs(joined))


class Conf:
    """A file and those that it includes. A missing file reads as empty."""

    def __init__(self, tree: Tree, path: Path, *, includes: bool = True) -> None:
        self.path = path
        self.lines: list[Line] = []
        self._tree, self._includes = tree, includes
        self._files: dict[Path, list[Line]] = {}
        self._read(path)

    def _read(self, path: Path) -> None:
        self._files[path] = list(_read_lines(self._tree.text(path) or ""))
        for line in self._files[path]:
            self.lines.append(line)
            if self._includes and (match := re.match(r"\s*include\s+(\S+)", line.text, re.I)):
                other = path.parent / match[1].replace("%c", self["ClusterName"].lower())
                if other in self._files or self._tree.read(other) is None:
                    fault = "twice" if other in self._files else "but it is missing"
                    raise ColoError(f"{path} includes {other} {fault}; mend that line")
                self._read(other)

    @property
    def paths(self) -> list[Path]:
        return list(self._files)

    def _setting(self, key: str) -> Line | None:
        found = [line for line in self.lines if key in line.pairs]
        return next((line for line in reversed(found) if line.pairs.kind not in _RECORDS), None)

    def __getitem__(self, key: str) -> str:
        line = self._setting(key)
        return line.pairs[key] if line else ""

    def __setitem__(self, key: str, value: str) -> None:
        if line := self._setting(key):
            line.pairs = line.pairs.changed({key: value})
            line.replace(line.pairs)
        else:
            self.append(f"{key}={value}")

    def lists(self, key: str, item: str) -> bool:
        return lists(self[key], item)

    def add_to(self, key: str, *items: str) -> None:
        if missing := [item for item in items if not self.lists(key, item)]:
            self[key] = ",".join(filter(None, [self[key], *missing]))

    def records(self, kind: str) -> Iterator[tuple[Line, Pairs]]:
        """Each NodeName or PartitionName line, and its values with those of DEFAULT lines."""
        defaults = Pairs()
        for line in self.lines:
            if line.pairs.kind == kind.lower():
                values = Pairs(f"{defaults} {line.pairs}")
                if values[kind].upper() == "DEFAULT":
                    defaults = values
                else:
                    yield line, values

    def append(self, text: object) -> None:
        lines = self._files[self.path]
        line = Line([], "", Pairs())
        line.follow_with(text)
        lines.insert(len(lines) - bool(lines and lines[-1].source == [""]), line)

    def texts(self) -> dict[Path, str | None]:
        """Each file that we edit or had edited, the main one last. None if it was all ours."""
        texts: dict[Path, str | None] = {}
        for path, lines in reversed(self._files.items()):
            text = "\n".join(part for line in lines for part in line.render())
            if _MARK in text or text != (self._tree.text(path) or ""):
                texts[path] = text or None
        return texts
