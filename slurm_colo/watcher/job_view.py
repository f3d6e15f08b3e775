"""A job on this node, as the SLO control sees it."""

from dataclasses import dataclass, field
from typing import Protocol

from slurm_colo.model import PROTECTED_SLOWDOWN, Options, Role
from slurm_colo.watcher.apply.hold.holder import HeldTime


@dataclass(frozen=True, kw_only=True)
class JobView:
    """A running --colo job at one sample. Only `time_held` is shared with its record."""

    job_id: int
    uid: int
    gpu_uuids: tuple[str, ...]
    options: Options
    threads_pct: int  # what its next GPU process will get
    pids: frozenset[int]  # proven to be the job's at the last sample
    gpu_pids: frozenset[int]  # those of them that hold the GPU: the only ones to signal
    server: str = ""  # jobs with the same one run at once under MPS, and others take turns
    began_s: float = 0.0  # on the monotonic clock
    holdable: bool = True
    gated: bool = False  # all its GPU processes launch their work through the preload
    leaving: bool = False  # it is ending, or is being evicted
    port: int | None = None  # an inference job's COLO_PORT
    most_credit_min: int | None = None  # None: it has no time limit, or the site credits nothing
    nodes: int = 1  # that its job runs on
    time_held: HeldTime = field(default_factory=HeldTime)

    @property
    def lends_bubbles(self) -> bool:
        """A trainer that accepts so little slowdown has other training run only in its bubbles."""
        slowdown = self.options.slowdown
        return self.options.role is Role.TRAIN and bool(slowdown and slowdown <= PROTECTED_SLOWDOWN)


class Host(Protocol):
    """What the SLO control may ask of the watcher."""

    def job_of(self, pid: int) -> int | None:
        """The job that the process belongs to right now, by the kernel's word."""

    def set_threads(self, job_id: int, threads_pct: int) -> None:
        """Give the job's next task this MPS thread percentage."""

    def set_summary(self, job_id: int, text: str) -> None:
        """Replace the line that the job's log gets at its end."""

    async def end_clients(self, job_id: int, pids: frozenset[int] | None) -> bool:
        """End these pids' MPS contexts, or all the job's. True if they can now be killed."""

    async def extend_time_limit(self, job_id: int, minutes: int) -> bool:
        """Raise the job's time limit, and its `time_held.credited_min`. False if it may not."""
