"""Reads the pairs of jobs that KACE and Tally measured on real GPUs."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_colo.model import ColoError
from slurm_colo.tables.table import UNKNOWN, Table

SHARING = "mps", "time_slicing"
_SPLIT = re.compile(r"\(ls([1-9][0-9]?|100),_*be([1-9][0-9]?|100)\)")
_LOAD = re.compile(r"_load_(0\.[0-9]*[1-9])")


class KaceRun(NamedTuple):
    """Two jobs under one MPS server. Each field holds the trainer's value, then the model's."""

    names: tuple[str, str]
    threads_pct: tuple[int, int]
    throughputs: tuple[float, float]


class TallyRun(NamedTuple):
    """A server beside a trainer. Each ratio is to the same job alone."""

    sharing: str
    trainer: str
    service_s: float
    load: float
    trainer_util: float
    mean_ratio: float
    p99_ratio: float
    training_ratio: float


class _Row(NamedTuple):
    where: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        if column not in self.cells:
            raise ColoError(f"{self.where} has no column {column}; restore the published file")
        return self.cells[column]

    def parse(self, text: str) -> float | None:
        if text.strip().lower() in UNKNOWN:
            return None
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise ColoError(f"{self.where}: {text!r} is not a positive number; write it like 12.5")
        return value

    def number(self, column: str) -> float:
        if (value := self.parse(self.text(column))) is None:
            raise ColoError(f"{self.where}: {column} has no value; fill it in or remove the row")
        return value


def _rows(path: Path, key: str) -> Iterator[_Row]:
    """The rows below the header, which is the first line with the column `key`."""
    table = Table(path, [key])
    rows = table.rows(title_lines=1000)
    if not (header := next(rows)):
        raise ColoError(f"{path} has no header with the column {key}; restore the published file")
    for cells in rows:
        padded = [cell.strip() for cell in cells] + [""] * len(header)
        row = _Row(f"{path} line {table.line}", dict(zip(header, padded, strict=False)))
        if row.text(key).lower() not in ("", key):
            yield row


def kace_curves(folder: Path) -> dict[str, dict[int, float]]:
    """Each workload's throughput alone, by thread percentage. Partial curves are left out."""
    curves = {}
    for row in _rows(folder / "kace-solo.csv", "workload"):
        points = {pct: row.parse(row.text(str(pct))) for pct in range(10, 101, 10)}
        if len(curve := {pct: value for pct, value in points.items() if value}) == len(points):
            curves[row.text("workload")] = curve
    return curves


def kace_runs(folder: Path) -> Iterator[KaceRun]:
    """Runs in which either job failed are left out."""
    for row in _rows(folder / "kace-pairs.csv", "workload1"):
        names = row.text("workload1"), row.text("workload2")
        for column, cell in row.cells.items():
            if split := _SPLIT.fullmatch(column):
                first, _, second = cell.strip("()").partition(",")
                if (trainer := row.parse(first)) and (model := row.parse(second)):
                    yield KaceRun(names, (int(split[1]), int(split[2])), (trainer, model))


def tally_runs(folder: Path) -> Iterator[TallyRun]:
    """The file repeats a pair's baselines for each of Tally's own settings; they count once."""
    solo = {row.text("exp_key"): row for row in _rows(folder / "tally-solo.csv", "exp_key")}
    pairs = {
        (row.text("high_priority_job"), row.text("best_effort_job")): row
        for row in _rows(folder / "tally-pairs.csv", "high_priority_job")
    }
    for (server, trainer), row in sorted(pairs.items()):
        if trainer not in solo or not (load := _LOAD.search(server)):
            raise ColoError(
                f"{row.where}: expected a server named like bert_load_0.5 and a trainer that "
                "tally-solo.csv lists; restore the published files"
            )
        mean_ms = row.number("high_priority_orig_avg_latency")
        p99_ms = row.number("high_priority_orig_99th_latency")
        for sharing in SHARING:
            yield TallyRun(
                sharing,
                trainer,
                service_s=mean_ms / 1000,
                load=float(load[1]),
                trainer_util=solo[trainer].number("gpu_util") / 100,
                mean_ratio=row.number(f"high_priority_{sharing}_avg_latency") / mean_ms,
                p99_ratio=row.number(f"high_priority_{sharing}_99th_latency") / p99_ms,
                training_ratio=row.number(f"best_effort_{sharing}_throughput"),
            )
