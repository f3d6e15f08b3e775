"""The jobs that run in a replay, with a row for each on each of its GPUs."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.plan.workload import Request
from slurm_colo.slurm.request import Binding


@dataclass(slots=True)
class Attempt:
    """One run of a job."""

    job_id: str
    request: Request
    gpus: list[int]
    binding: Binding
    first_step: int
    first_position: float  # of its checkpoint
    reserved_mib: int  # for a borrower, its limit
    slowdown: float  # that it accepts on each node
    swappable: bool = False


class Row(NamedTuple):
    number: int  # the job's, in the workload
    gpu: int
    handle: int  # in the fleet
    offset: int  # of its samples in `Traces`
    stride: int
    length: int
    seen_at: int  # where `Traces` keeps what is seen of it, less its first step
    seen_end: int
    width: int  # its job's GPUs
    rank: int  # its place among them
    limit_mib: int
    reserved_mib: int
    fair_load: float  # up to which the guard does not blame it; below 0 for a borrower
    slowdown: float
    first_step: int
    first_position: float
    position: float  # in samples
    memory_mib: float = 0  # on its GPU in the last step


class Layout(NamedTuple):
    firsts: Ints  # each job's first row
    job: Ints  # for each row, its job's place among those
    shared: Mask
    alone: Mask  # on all of its job's GPUs


class Running:
    """It has an array for each of `Row`'s fields. A job's rows lie together."""

    def __init__(self) -> None:
        self.attempts: dict[int, Attempt] = {}  # by number
        self._layout: Layout | None = None
        self._set(np.zeros((len(Row._fields), 0)))

    def add(self, rows: list[Row]) -> None:
        added = np.fromiter(chain.from_iterable(rows), float).reshape(len(rows), -1)
        self._set(np.concatenate([self._table, added.T], axis=1))

    def keep(self, rows: Ints) -> None:
        self._set(self._table.take(rows, axis=1))

    def of_gpu(self, values: Floats | Mask) -> Floats:
        """For each row, the sum over its GPU's rows."""
        sums: Floats = np.bincount(self.gpu, values)[self.gpu].astype(float, copy=False)
        return sums

    def of_job(self, operation: np.ufunc, values: Floats) -> Floats:
        """For each row, the least, the most or the sum over its job's rows."""
        firsts, job, _, _ = self.layout
        if firsts.size == values.size:
            return values
        folded: Floats = operation.reduceat(values, firsts)[job]
        return folded

    @property
    def layout(self) -> Layout:
        if not self._layout:
            first, shared = self._rank == 0, np.bincount(self.gpu)[self.gpu] > 1
            job = first.cumsum() - 1
            alone = np.bincount(job, shared)[job] == 0
            self._layout = Layout(first.nonzero()[0], job, shared, alone)
        return self._layout

    def _set(self, table: Floats) -> None:
        self._table, whole = table, table[:10].astype(np.intp)
        self.number, self.gpu, self.handle, self.offset, self.stride = whole[:5]
        self.length, self.seen_at, self.seen_end, self.width, self._rank = whole[5:]
        self.limit_mib, self.reserved_mib, self.fair_load, self.slowdown = table[10:14]
        self.first_step, self.first_position, self.position, self.memory_mib = table[14:]
        self._layout = None
