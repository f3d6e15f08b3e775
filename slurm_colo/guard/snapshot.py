"""A node's GPUs and their --colo jobs at one moment."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_colo.model import SLOWDOWN_BESIDE_TRAINING


class Phase(Enum):
    STARTING = auto()  # none of its processes is on the GPU
    RUNNING = auto()
    SUSPENDED = auto()  # by Slurm
    LEAVING = auto()  # we are having it requeued or cancelled
    ENDING = auto()  # Slurm is ending it

    @property
    def departs(self) -> bool:
        return self in (Phase.LEAVING, Phase.ENDING)

    def holdable(self, *, pausable: bool) -> bool:
        return pausable and not self.departs


class SloView(NamedTuple):
    """How a server has fared against its SLO."""

    missed_s: float = 0.0  # for how long it has been missed among these neighbours
    meets_alone: bool | None = None  # None: it has not been seen without another server
    ever_on_time: bool = False  # any one of its requests


class SwapView(NamedTuple):
    """A job under the preload, on a node that swaps. Sizes are of one of its GPUs."""

    swapped_mib: float = 0.0  # in the host's memory
    movable_mib: float = 0.0  # of what is on the GPU. 0 for a job that must not be swapped
    wanted_mib: float = 0.0  # by an allocation that waits
    waiting_s: float = 0.0  # for how long it has wanted its GPUs in vain; 0 if it does not
    idle_s: float = 0.0  # since any of its processes gave a GPU work
    after_s: float = 600.0  # idle for this long, it makes room for any job
    bursty: bool = False  # it is interactive, or has been idle for most of its life
    spills: bool = False  # a part of what it asks for can be given in the host's memory
    moving: bool = False
    move_s: float = 0.0  # how long its last return took
    back_s: float = math.inf  # since then


class JobView(NamedTuple):
    """A job on one of its GPUs. Loads are shares of the GPU's time, from 0 to 1."""

    job_id: int
    began_s: float
    phase: Phase = Phase.RUNNING
    restartable: bool = False  # its user has agreed to a requeue
    retries: bool = True  # if restartable: a run that fails for lack of memory may be tried again
    pausable: bool = True  # a pause would cost it only time
    setbacks: int = 0

    memory_mib: float = 0.0
    peak_mib: float = 0.0
    reserved_mib: float = 0.0  # for a borrower, its limit
    declared: bool = False  # its user gave that size, with --colo-mem
    borrows: bool = False
    waits: bool = False  # under the preload, its allocations wait for room instead of failing
    swap: SwapView | None = None
    ran_out: bool = False  # since the last step, a process of it died for lack of GPU memory

    processes: int = 1  # on the GPU
    placed_load: float = 1.0
    share: float | None = None  # what it got of the GPU, where NVML can tell
    load: float | None = None  # what it would put on the GPU alone, where that is measured
    slowdown: float = SLOWDOWN_BESIDE_TRAINING  # that it accepts on this node
    done_s: float = 0.0  # how long its work so far would have taken alone
    lost_s: float = 0.0  # how much longer it took

    serves: bool = False
    slo: SloView | None = None
    protected: bool = False  # a trainer in whose bubbles others run
    out_of_credit: bool = False  # it was paused for as long as its time limit may be raised
    recalled: str | None = None  # why the dispatcher wants its GPU back, at the end of a lease

    @property
    def swapped_mib(self) -> float:
        return self.swap.swapped_mib if self.swap else 0.0

    @property
    def movable_mib(self) -> float:
        return self.swap.movable_mib if self.swap else 0.0

    @property
    def size_mib(self) -> float:
        """On the GPU and in the host's memory."""
        return self.memory_mib + self.swapped_mib

    @property
    def holdable(self) -> bool:
        return self.phase.holdable(pausable=self.pausable)

    @property
    def evictable(self) -> bool:
        return self.restartable and not self.phase.departs


class GpuView(NamedTuple):
    uuid: str
    total_mib: float
    util_pct: float | None
    jobs: Sequence[JobView]
    stray_mib: float = 0.0  # in use, but by none of these jobs

    @property
    def free_mib(self) -> float:
        return self.total_mib - self.stray_mib - sum(job.memory_mib for job in self.jobs)


class NodeSnapshot(NamedTuple):
    now_s: float
    gpus: Sequence[GpuView]
    swap_mib: float = 0.0  # the host's memory for each GPU


def share_of_slowdown(slowdown: float | None, nodes: int) -> float:
    """What one node may cost a job. A loss on any node stalls all, and none knows the others'."""
    return 1 + ((slowdown or SLOWDOWN_BESIDE_TRAINING) - 1) / nodes
