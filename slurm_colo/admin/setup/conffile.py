"""Slurm's Key=Value files, edited so that each edit can be taken back byte for byte.

A line of ours ends in a mark, and a line that it stands in for stays as a comment. Reading a file
undoes both, so setup always starts from what the site wrote.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.admin.setup.tree import Tree
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs, included, lists, statements

_MARK = " # colo setup"
_WAS = "#colo-was: "
_RECORDS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")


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
    theirs = (each.removeprefix(_WAS) for each in text.split("\n") if not _is_ours(each))
    return (Line(source, joined, Pairs(joined)) for source, joined in statements(theirs))


def _is_ours(line: str) -> bool:
    return line.rstrip().endswith(_MARK)


class Conf:
    """A file and those that it includes. A missing file reads as empty."""

    def __init__(self, tree: Tree, path: Path, *, includes: bool = True) -> None:
        self.path = path
        self.lines: list[Line] = []
        self.written: list[Pairs] = []  # by an earlier run of setup
        self._tree, self._includes = tree, includes
        self._files: dict[Path, list[Line]] = {}
        self._read(path)

    def _read(self, path: Path) -> None:
        text = self._tree.text(path) or ""
        self._files[path] = list(_read_lines(text))
        self.written += map(Pairs, filter(_is_ours, text.split("\n")))
        for line in self._files[path]:
            self.lines.append(line)
            if self._includes and (name := included(line.text)):
                other = path.parent / name.replace("%c", self["ClusterName"].lower())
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
