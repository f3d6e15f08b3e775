"""What is known of a job's swapping."""

import math
import time
from dataclasses import dataclass, field

from msgspec import Struct

from slurm_colo.watcher.sessions.mover import Amounts

_SPILL_S = 5.0  # an allocation that waits tries again ten times a second


class SwapRecord(Struct):
    """Saved in the job's record."""

    host_mib: int = 0  # the most that it may have on the host for each GPU; 0 if it is not swapped
    after_s: float = 0.0
    swaps: int = 0
    swapped_s: float = 0.0
    wait_s: float = 0.0
    active_s: float = 0.0  # in which it used a GPU, or wanted to
    able: bool | None = None  # whether it has shown that nearly all its memory can move


@dataclass
class SwapState:
    """Times are on the monotonic clock."""

    amounts: dict[str, Amounts] = field(default_factory=dict)  # by GPU, as is the next
    residue_mib: dict[str, float] = field(default_factory=dict)
    moving: str | None = None  # on which GPU
    fixed: bool = False
    barred: bool = False  # it waits for room that it could not give back
    unable_s: float | None = None  # since when it has seemed that too little of it can move
    calls: int = 0
    called_s: float = field(default_factory=time.monotonic)
    out_since_s: float | None = None
    waits_since_s: float | None = None
    told_to_wait: bool = False
    told_spilled: bool = False
    from_host: bool = False  # it runs although it is swapped out
    spilled: bool = False  # it runs, with a little of its memory on the host
    spill_s: float = math.inf  # since when its waiting allocation may use the host's memory
    moved_s: float = -math.inf  # when a move last got anywhere
    stuck_until_s: float = -math.inf  # it could not be swapped out, and is not asked again yet
    no_return_s: float = -math.inf  # when it last could not be swapped in
    doubt_s: float | None = None  # since when its allocation has seemed beyond help
    returning_s: float = 0.0  # the moves in since it was last swapped out
    move_s: float = 0.0
    back_s: float = -math.inf

    @property
    def swapped_mib(self) -> float:
        """Of its fullest GPU."""
        return max((each.swapped_mib for each in self.amounts.values()), default=0)

    @property
    def spills(self) -> bool:
        """Only plain allocations can, which shows in whether one does."""
        return time.monotonic() < self.spill_s + _SPILL_S

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self.called_s
