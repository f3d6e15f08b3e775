"""The account of each GPU's memory. A row is one job on one GPU, as in `LoadTable`.

A job counts at three sizes, each at most the one before:

- Its claim is what it was given. A job that fits beside the claims is an owner.
- Its reservation shrinks to what it uses, with a margin, unless it declared its size.
- Its use, with that margin, is all that stands in the way of a job that would otherwise wait.

A job that lends nothing counts at its claim throughout. A job that comes into another's claim is a
borrower, and gives way if the room is needed. Where memory is swapped, a job that can be swapped
may also borrow what others hold, as far as that can move to the host.
"""

from collections.abc import Sequence

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints
from slurm_colo.placement.demand import Demand, Lends
from slurm_colo.placement.profile import LEAST_MARGIN_MIB

CLAIMED, RESERVED, USED = range(3)

_MARGIN = 1.2  # a job that is still running may not have reached its peak
_LEAST_RESIDUE_MIB = 1536  # a job that has not started yet will have contexts too
_TURNING_MIB = 1024  # were both the GPU and the host full, nothing could move either way


class Ledger:
    def __init__(self, min_run_s: float) -> None:
        self._min_run_s = min_run_s
        self.size_mib, self.stray_mib, self.swap_mib = np.zeros((3, 0))  # by GPU
        self._free_mib = np.zeros((3, 0))
        self._gpu = np.zeros(0, np.intp)
        # For each row: its three sizes until it is observed, and the least that each shrinks to.
        self._first_mib, self._least_mib, self._sizes_mib = np.zeros((3, 3, 0))
        self._peak_mib, self._elapsed_s = np.zeros((2, 0))  # a peak of NaN is unknown
        self._calm_mib = np.zeros(0)  # a sample up to this changes none of the row's sizes
        self._residue_mib, self._dormant = np.zeros((2, 0))  # NaN if it cannot be swapped; 0 or 1
        self._stale = False
        self._swap_room: tuple[Floats, Floats] | None = None
        self.has_stray = False

    @property
    def free_mib(self) -> Floats:
        """By CLAIMED, RESERVED or USED, and by GPU. It is negative where a GPU is overbooked."""
        self._refresh()
        return self._free_mib

    def _refresh(self) -> None:
        if self._stale:
            self._stale, rows = False, (self._gpu >= 0).nonzero()[0]
            self._sizes_mib[:, rows] = sizes = self._sizes(rows)
            taken = [np.bincount(self._gpu[rows], each, self.size_mib.size) for each in sizes]
            self._free_mib = self.size_mib - self.stray_mib - np.array(taken)
            settled = np.where(self._elapsed_s >= self._min_run_s, self._peak_mib, np.nan)
            np.fmax(self._calm_mib, settled, out=self._calm_mib)

    def extend(self, size_mib: Floats) -> None:
        self.size_mib = np.append(self.size_mib, size_mib)
        self.stray_mib = np.append(self.stray_mib, np.zeros_like(size_mib))
        self.swap_mib = np.append(self.swap_mib, np.zeros_like(size_mib))
        self._stale, self._swap_room = True, None

    def set_gpus(self, stray_mib: Sequence[int], swap_mib: Sequence[int]) -> None:
        """For each: what processes outside any job hold, and its part of the host's memory."""
        if not np.array_equal(stray_mib, self.stray_mib):
            self.stray_mib[:], self.has_stray, self._stale = stray_mib, any(stray_mib), True
        self.swap_mib[:], self._swap_room = swap_mib, None

    def set_swappable(self, row: int, residue_mib: int | None, *, dormant: bool) -> None:
        """A residue of None: it cannot be swapped."""
        self._residue_mib[row] = (
            np.nan if residue_mib is None else max(residue_mib, _LEAST_RESIDUE_MIB)
        )
        self._dormant[row], self._swap_room = dormant, None

    def room_by_swapping(self) -> tuple[Floats, Floats]:
        """By GPU: the most that a newcomer may have, and what it can have while the others work.

        Only what can be undone is offered. Each job must fit beside the others' residues, and the
        host must hold whatever the claims exceed the GPU by.
        """
        if self._swap_room:
            return self._swap_room
        self._refresh()
        rows = (self._gpu >= 0).nonzero()[0]
        gpus, used = self._gpu[rows], self._sizes_mib[USED, rows]
        fixed = np.fmin(self._residue_mib[rows], used)

        def left(sizes: Floats) -> Floats:
            return self.size_mib - self.stray_mib - np.bincount(gpus, sizes, self.size_mib.size)

        largest, beside_fixed = np.zeros(self.size_mib.size), left(fixed)
        np.maximum.at(largest, gpus, np.fmax(self._peak_mib[rows], 0) - fixed)
        most = np.minimum(beside_fixed, self._free_mib[CLAIMED] + self.swap_mib - _TURNING_MIB)
        most *= (self.swap_mib > 0) & (largest + _LEAST_RESIDUE_MIB <= beside_fixed)
        self._swap_room = most, np.minimum(most, left(np.where(self._dormant[rows], fixed, used)))
        return self._swap_room

    def add(
        self,
        row: int,
        gpu: int,
        demand: Demand,
        lends: Lends,
        borrowed_mib: int,
        peak_mib: int | None,
        elapsed_s: float,
    ) -> None:
        """`borrowed_mib`: a borrower's limit, and 0 for an owner."""
        if row >= self._gpu.size:
            self._grow(row)
        size_mib = float(self.size_mib[gpu])
        guess = min(demand.memory_mib or borrowed_mib or size_mib, size_mib)
        claim = guess if demand.sure or borrowed_mib else size_mib
        kept = guess * (demand.memory_declared or lends is Lends.NOTHING)
        unlent = 0 if lends is Lends.ALL_UNUSED else kept
        self._first_mib[:, row] = claim, guess, guess
        self._least_mib[:, row] = claim, kept, unlent  # a borrower may grow up to its limit
        self._gpu[row], self._elapsed_s[row] = gpu, elapsed_s
        self._peak_mib[row] = np.nan if peak_mib is None else peak_mib
        self._residue_mib[row], self._swap_room = np.nan, None
        self._calm_mib[row] = guess if unlent == guess else np.nan
        if not self._stale:
            sizes = self._first_mib[:, row] if peak_mib is None else self._sizes([row])[:, 0]
            self._sizes_mib[:, row] = sizes
            self._free_mib[:, gpu] -= sizes

    def remove(self, row: int) -> None:
        if not self._stale:
            self._free_mib[:, self._gpu[row]] += self._sizes_mib[:, row]
        self._gpu[row], self._swap_room = -1, None

    def advance(self, rows: Ints, memory_mib: Floats, interval_s: float) -> None:
        self._peak_mib[rows] = np.fmax(self._peak_mib[rows], memory_mib)
        self._elapsed_s[rows] += interval_s
        self._stale = self._stale or not (memory_mib <= self._calm_mib[rows]).all()
        self._swap_room = None

    def reserved_mib(self) -> list[float]:
        """By row."""
        self._refresh()
        reserved: list[float] = self._sizes_mib[RESERVED].tolist()
        return reserved

    def _sizes(self, rows: Ints | list[int]) -> Floats:
        peak = self._peak_mib[rows]
        fit = np.maximum(np.rint(peak * _MARGIN), peak + LEAST_MARGIN_MIB)
        fit = np.minimum(fit, self.size_mib[self._gpu[rows]])
        first = self._first_mib.take(rows, axis=1)
        # No size grows by its margin alone, but a job that has outgrown one counts as it is.
        fit = np.where(peak <= first, np.minimum(fit, first), fit)
        observed = (self._elapsed_s[rows] >= self._min_run_s) & ~np.isnan(peak)
        shrunk = np.maximum(self._least_mib.take(rows, axis=1), fit)
        sizes: Floats = np.where(observed, shrunk, np.fmax(first, peak))
        return sizes

    def _grow(self, row: int) -> None:
        more = max(row + 1 - self._gpu.size, self._gpu.size // 4, 16)
        self._gpu = np.append(self._gpu, np.full(more, -1))
        for name in (
            "_first_mib",
            "_least_mib",
            "_sizes_mib",
            "_peak_mib",
            "_elapsed_s",
            "_calm_mib",
            "_residue_mib",
            "_dormant",
        ):
            column = getattr(self, name)
            setattr(self, name, np.append(column, np.zeros((*column.shape[:-1], more)), axis=-1))
