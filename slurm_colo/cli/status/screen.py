"""What standard output can show: its size, its characters and colour."""

import locale
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Self

import click

from slurm_colo.cli.sparkline import sparkline
from slurm_colo.history.series import shorten
from slurm_colo.model import printable

_BAR_WIDTH = 8
_NARROWEST = 20  # below this, wrapping does more harm than running over


def cells(text: str) -> int:
    """How many columns of a terminal the text fills."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # takes 10 ms, and most text needs none of it

    return cell_len(text)


def pad(text: str, width: int) -> str:
    return text + " " * (width - cells(text))


@dataclass(frozen=True)
class Screen:
    columns: int | None = None  # None in a pipe, where nothing is cut or wrapped
    rows: int | None = None
    encoding: str = "utf-8"
    colour: bool = False

    @classmethod
    def of_stdout(cls) -> Self:
        encoding = sys.stdout.encoding
        if "utf" in encoding.lower():
            encoding = locale.getencoding()  # Python writes UTF-8 even under LC_ALL=C
        if not sys.stdout.isatty():
            return cls(encoding=encoding)
        columns, rows = shutil.get_terminal_size()
        if os.environ.get("TERM", "dumb") == "dumb":
            return cls(columns, None, encoding)
        return cls(columns, rows, encoding, not os.environ.get("NO_COLOR"))

    @property
    def ascii_only(self) -> bool:
        return "utf" not in self.encoding.lower()

    def text(self, text: str) -> str:
        """Users' words, with whatever this screen would obey or cannot show spelt out."""
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def cut(self, text: str, width: int) -> str:
        """As in squeue and sacct, + marks a cut."""
        text = self.text(text)
        if self.columns is None or cells(text) <= width:
            return text
        return _head(text, width - 1) + "+"

    def room(self, used: int, least: int) -> int:
        return max(least, (self.columns or sys.maxsize) - used)

    def wrap(self, text: str, lead: str = "", colour: str | None = None) -> list[str]:
        """The text after `lead`, with its further lines indented as far."""
        width, lines = self.room(cells(lead), _NARROWEST), []
        rest = self.text(text)
        while cells(rest) > width:
            head = _head(rest, width + 1).rpartition(" ")[0] or _head(rest, width)
            lines.append(head)
            rest = rest[len(head) :].lstrip(" ")
        leads = [lead, *[" " * cells(lead)] * len(lines)]
        return [
            start + click.style(line, fg=colour)
            for start, line in zip(leads, [*lines, rest], strict=True)
        ]

    def bar(self, part: float | None, whole: float | None) -> str:
        """Any use shows as some, and only full use as full."""
        if part is None or not whole:
            return " " * _BAR_WIDTH
        least, most = int(part > 0), _BAR_WIDTH - (part < whole)
        filled = min(most, max(least, round(part / whole * _BAR_WIDTH)))
        full, empty = "#." if self.ascii_only else "█░"
        return full * filled + empty * (_BAR_WIDTH - filled)

    def spark(self, series: Sequence[float | None], width: int) -> str:
        return sparkline(shorten(series, width), self.ascii_only)

    def print(self, lines: Sequence[str]) -> None:
        click.echo("".join(f"{line}\n" for line in lines), nl=False, color=self.colour)

    def redraw(self, lines: Sequence[str]) -> None:
        """Replace the last frame, without flicker. Where that cannot be done, add one."""
        if self.rows is None:
            self.print([*lines, ""])
            return
        if len(lines) >= self.rows > 2:
            hidden = len(lines) - self.rows + 2
            lines = [*lines[:-hidden], f"and {hidden} more lines; narrow it with -u, -j or -w"]
        frame = "".join(f"\x1b[K{line if self.colour else click.unstyle(line)}\n" for line in lines)
        click.echo(f"\x1b[H{frame}\x1b[J", nl=False, color=True)


def _head(text: str, width: int) -> str:
    filled = accumulate(map(cells, text))
    return text[: sum(1 for _ in takewhile(lambda used: used <= width, filled))]
