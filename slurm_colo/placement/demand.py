"""What a job asks of a GPU: its options, filled in from its profile."""

from enum import IntEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.model import (
    SLOWDOWN_BESIDE_INFERENCE,
    SLOWDOWN_BESIDE_TRAINING,
    Options,
    Role,
    format_size,
)
from slurm_colo.placement.arrays import Floats
from slurm_colo.placement.headroom import Headroom
from slurm_colo.placement.profile import Load, Profile

_UNKNOWN = Load.flat(1.0)
_UNLEARNED = Headroom()


class Lends(IntEnum):
    """Which of the memory that a running job does not use may go to borrowers."""

    NOTHING = 0
    GUESSED = 1  # what it was given without asking, and so nothing that --colo-mem declared
    ALL_UNUSED = 2


class Demand(Struct, frozen=True, eq=False):
    load: Load
    load_known: bool
    memory_mib: int | None  # None: unknown, so it takes a whole GPU
    least_memory_mib: int  # the same without the margin, which a GPU of its own need not hold
    memory_declared: bool
    inference: bool
    has_slo: bool
    slowdown: float | None
    durations_s: Floats | None
    note: str | None
    sure: bool = True  # its size is declared, or that of the same run before
    safe_memory_mib: int | None = None  # the size for a job that would fail of a wrong guess
    warning: str | None = None  # why its history asks for more than usual
    may_borrow: bool = False  # it can be run again if it must give way
    may_lend: bool = False  # once it runs, so it leaves shards for borrowers
    swappable: bool = True  # no earlier run has shown otherwise
    swaps: bool = False  # it may be swapped, on the nodes that swap
    bursts: bool = False  # it mostly rests, so busy jobs may be swapped out for it now and then
    set_back: bool = False  # sharing has gone wrong for it before
    holdable: bool = True  # it may be paused for an SLO
    ranks: int = 1  # the GPUs it runs on, in step
    headroom: Headroom = _UNLEARNED  # of its SLO

    @classmethod
    def of(cls, options: Options, profile: Profile | None = None) -> Self:
        """What the user declares goes before what was recorded."""
        load = profile.load if profile else None
        if options.util_pct is not None:
            load = Load.flat(options.util_pct / 100)
        inference = options.role is Role.INFER or options.slo is not None
        return cls(
            load=load or _UNKNOWN,
            load_known=load is not None,
            memory_mib=options.mem_mib or (profile.memory_mib if profile else None),
            least_memory_mib=options.mem_mib or (profile and profile.peak_mem_mib) or 0,
            memory_declared=options.mem_mib is not None,
            inference=inference,
            has_slo=options.slo is not None,
            slowdown=options.slowdown,
            durations_s=profile.durations_s if profile else None,
            note=_memory_note(options, profile),
            warning=profile.note if profile else None,
            swappable=not profile or profile.swappable,
            sure=options.mem_mib is not None or not profile or profile.sure,
            safe_memory_mib=options.mem_mib or (profile.safe_memory_mib if profile else None),
        )

    def sized_safely(self) -> Self:
        """As an owner, with the room that it will hardly outgrow, or else with a whole GPU."""
        if self.memory_mib is None:
            return self
        note = None
        if self.safe_memory_mib is None:
            cause = self.warning or "no earlier run has used its GPU yet"
            note = f"{cause}, so this one gets a GPU of its own"
        return replace(self, memory_mib=self.safe_memory_mib, sure=True, note=note)

    @property
    def slowdown_beside_training(self) -> float:
        return self.slowdown or SLOWDOWN_BESIDE_TRAINING

    @property
    def slowdown_beside_inference(self) -> float:
        return self.slowdown or SLOWDOWN_BESIDE_INFERENCE


def _memory_note(options: Options, profile: Profile | None) -> str | None:
    if not (profile and profile.note and profile.memory_mib):
        return None
    room = format_size(profile.memory_mib)
    if options.mem_mib is None:
        return f"{profile.note}, so this one gets up to {room}"
    if options.mem_mib < profile.memory_mib:
        return f"{profile.note}; --colo-mem is a hard limit, so consider raising it to {room}"
    return None
