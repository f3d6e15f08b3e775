"""One job's swapping, as its page shows it and takes orders for it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slurm_colo.watcher.sessions.page import GPUS, Swap, SwapSlot, tell

STALL_S = 20.0  # longer than a process waits for its work to end

_MOST_BYTES = 2**44  # a larger figure is corrupt


class Amounts(NamedTuple):
    """Of one GPU, over all the job's processes."""

    movable_mib: float = 0.0
    swapped_mib: float = 0.0
    wanted_mib: float = 0.0


class Moved(NamedTuple):
    out: bool
    mib: float  # 0 if it failed
    took_s: float


class _Order(NamedTuple):
    gpu_uuid: str
    out: bool
    process: int
    number: int
    before_mib: float
    began_s: float


def _mib(sizes: Iterable[int]) -> float:
    return sum(size for size in sizes if size < _MOST_BYTES) / 2**20


class Mover:
    def __init__(self, page: Swap, uuids: Sequence[str], numbers: Callable[[], list[int]]) -> None:
        """`numbers` gives the slots of the job's processes."""
        self._page, self._uuids, self._numbers = page, uuids[:GPUS], numbers
        self._order: _Order | None = None
        self._progress = 0.0, 0.0  # what was swapped out when that last changed, and the time

    @property
    def moving(self) -> str | None:
        """On which GPU."""
        return self._order.gpu_uuid if self._order else None

    @property
    def fixed(self) -> bool:
        """Whether a process can reach its memory in ways that the preload does not see."""
        return any(slot.fixed for slot in self._slots())

    @property
    def waits(self) -> bool:
        return any(slot.waits for slot in self._slots())

    @property
    def barred(self) -> bool:
        """Whether an allocation waits because of `limit_residue`."""
        return any(slot.barred for slot in self._slots())

    @property
    def calls(self) -> int:
        """It changes while the job uses a GPU."""
        return sum(slot.calls for slot in self._slots())

    def amounts(self) -> dict[str, Amounts]:
        slots = self._slots()
        return {
            uuid: Amounts(
                _mib(slot.movable[column] for slot in slots if not slot.fixed),
                _mib(slot.away[column] for slot in slots),
                _mib(slot.wanted[column] for slot in slots),
            )
            for column, uuid in enumerate(self._uuids)
        }

    def keep(self, *, held: bool) -> None:
        """Unless this is called every few seconds, the job runs and takes its memory back."""
        self._page.beat = self._page.beat % (2**32 - 1) + 1
        if self._page.hold != held:
            tell(self._page, "hold", held)
            for slot in self._slots():
                tell(slot, "move", slot.move)

    def show_room(self, gpu_uuid: str, mib: float) -> None:
        if gpu_uuid in self._uuids:
            self._page.room_bytes[self._uuids.index(gpu_uuid)] = int(mib) << 20

    def limit_residue(self, gpu_uuid: str, mib: float | None, *, fixed: bool) -> None:
        """`fixed`: all its memory counts as residue."""
        self._page.fixed = fixed
        if gpu_uuid in self._uuids:
            self._page.residue_bytes[self._uuids.index(gpu_uuid)] = int(mib or 0) << 20

    def allow_spill(self, gpu_uuid: str, mib: float) -> None:
        if gpu_uuid in self._uuids:
            self._page.spill_bytes[self._uuids.index(gpu_uuid)] = int(mib * 2**20)

    def move(self, gpu_uuid: str, mib: float, *, out: bool) -> None:
        """Asks the process that has the most to move. Whole chunks move, so it may be more."""
        if self._order or gpu_uuid not in self._uuids or not (numbers := self._numbers()):
            return
        column, slots = self._uuids.index(gpu_uuid), self._page.slots
        process = max(numbers, key=lambda n: (slots[n].movable if out else slots[n].away)[column])
        slot, before_mib = slots[process], self.amounts()[gpu_uuid].swapped_mib
        slot.move_column, slot.move_out, slot.move_bytes = column, out, int(mib * 2**20) + 1
        number = (slot.move + 1) % 2**32
        self._order = _Order(gpu_uuid, out, process, number, before_mib, time.monotonic())
        self._progress = before_mib, time.monotonic()
        tell(slot, "move", number)

    def outcome(self) -> Moved | None:
        """Of the last order, once. One that makes no progress is called off."""
        if not (order := self._order):
            return None
        slot, now_s = self._page.slots[order.process], time.monotonic()
        going = order.process in self._numbers() and slot.moved != order.number == slot.move
        swapped_mib = self.amounts()[order.gpu_uuid].swapped_mib
        if swapped_mib != self._progress[0]:
            self._progress = swapped_mib, now_s
        if going and now_s < self._progress[1] + STALL_S:
            return None
        if going:
            slot.move_bytes = 0
            tell(slot, "move", (order.number + 1) % 2**32)
        self._order = None
        return Moved(order.out, abs(swapped_mib - order.before_mib), now_s - order.began_s)

    def _slots(self) -> list[SwapSlot]:
        return [self._page.slots[number] for number in self._numbers()]
