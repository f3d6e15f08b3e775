"""What the readers pass to each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]  # NaN is unknown
Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass(frozen=True)
class Hints:
    """The options that settle what a file leaves open."""

    interval_s: float | None = None
    gpu_count: int | None = None
    gpu_mem_mib: int | None = None
    columns: tuple[str, ...] | None = None
    util_unit: str | None = None
    mem_unit: str | None = None
    decimal: str | None = None
    skip_bad_lines: bool = False


@dataclass
class Table:
    """A log as named columns of text. The rows may include headers, titles and damage."""

    names: list[str]
    rows: Iterator[Row]
    header_line: int = 0
    decimal: str | None = "."  # None: the format allows either mark
    may_be_cut: bool = False  # the file stops without a line end
    row_word: str = "line"
    notes: list[str] = field(default_factory=list)  # all that was assumed or left out


@dataclass
class Trace:
    """One GPU's samples."""

    gpu: str
    util_pct: Floats
    mem_mib: Floats
    time_s: Floats | None  # known for every sample or for none
    own: bool = False  # the log says that its program used this GPU

    @property
    def mean_util_pct(self) -> float | None:
        return None if np.isnan(self.util_pct).all() else float(np.nanmean(self.util_pct))

    @property
    def peak_mem_mib(self) -> int | None:
        return None if np.isnan(self.mem_mib).all() else round(np.nanmax(self.mem_mib))


@dataclass
class Log:
    traces: list[Trace]
    notes: list[str]
