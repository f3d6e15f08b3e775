"""The jobs that run in a replay, with a row for each on each of its GPUs."""

from dataclasses import dataclass
from functools import cached_property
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


class Running:
    """It has an array for each of `Row`'s fields. A job's rows lie together."""

    def __init__(self) -> None:
        self.attempts: dict[int, Attempt] = {}  # by number
        self.position: Floats = np.zeros(0)  # in samples
        self.sampled, self.memory_mib = np.zeros((2, 0))  # its position and size in the last step
        self._set(np.zeros((len(Row._fields), 0)))

    def add(self, rows: list[Row]) -> None:
        added = np.array(rows, float).T
        self.position = np.concatenate([self.position, added[-1]])
        self.sampled = np.concatenate([self.sampled, added[-1]])
        self.memory_mib = np.concatenate([self.memory_mib, np.zeros(len(rows))])
        self._set(np.concatenate([self._table, added], axis=1))

    def keep(self, rows: Ints) -> None:
        self.position, self.memory_mib = self.position[rows], self.memory_mib[rows]
        self.sampled = self.sampled[rows]
        self._set(self._table.take(rows, axis=1))

    def of_gpu(self, values: Floats | Mask) -> Floats:
        """For each row, the sum over its GPU's rows."""
        sums: Floats = np.bincount(self.gpu, values)[self.gpu].astype(float, copy=False)
        return sums

    def of_job(self, operation: np.ufunc, values: Floats) -> Floats:
        """For each row, the least, the most or the sum over its job's rows."""
        if self.firsts.size == values.size:
            return values
        folded: Floats = operation.reduceat(values, self.firsts).repeat(self.width[self.firsts])
        return folded

    @cached_property
    def firsts(self) -> Ints:
        """Each job's first row."""
        firsts: Ints = (self._rank == 0).nonzero()[0]
        return firsts

    @cached_property
    def shared(self) -> Mask:
        shared: Mask = np.bincount(self.gpu)[self.gpu] > 1
        return shared

    @cached_property
    def alone(self) -> Mask:
        """On all of its job's GPUs."""
        alone: Mask = self.of_job(np.add, self.shared.astype(float)) == 0
        return alone

    def _set(self, table: Floats) -> None:
        self._table, whole = table, table[:10].astype(np.intp)
        self.number, self.gpu, self.handle, self.offset, self.stride, self.length = whole[:6]
        self.seen_at, self.seen_end, self.width, self._rank = whole[6:]
        self.limit_mib, self.reserved_mib, self.fair_load, self.slowdown, *firsts = table[10:]
        self.first_step, self.first_position = firsts
        for derived in "firsts", "shared", "alone":
            vars(self).pop(derived, None)
