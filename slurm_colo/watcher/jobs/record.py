"""What a restarted watcher needs in order to carry on with a job, without slurmctld."""

from typing import Self

import msgspec
from msgspec import Struct, field

from slurm_colo.gpu.nvml import Device
from slurm_colo.model import Cause, Latency, ProfileKey
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request
from slurm_colo.watcher.apply.hold.holder import HeldTime
from slurm_colo.watcher.jobs.company import SharingCost
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.observe.recording import Recording
from slurm_colo.watcher.observe.swapping import SwapRecord
from slurm_colo.watcher.site import Site


class Usage(Struct):
    """What is measured of it for the history."""

    started_s: float  # Unix time
    began_s: float  # the same moment on the monotonic clock, which cannot jump
    recording: Recording
    key: ProfileKey | None = None
    suspended_s: float = 0.0
    shared: bool = False  # whether it ever had a neighbour
    latencies: list[Latency] = []
    company: SharingCost = field(default_factory=SharingCost)


class Environment(Struct):
    """What its tasks are given."""

    naming: Naming = Naming.UUIDS
    pci_order: bool = False  # the node's GPUs differ, so CUDA would count the fastest first
    threads_pct: int = 100
    port: int | None = None
    preload: str | None = None  # the library's path, if it gets that
    notices: list[str] = []


class Mps(Struct):
    """Which MPS daemon is its own."""

    attached: bool = field(default=False, name="mps")
    served: list[Device] = []  # the daemon's GPUs
    own_server: bool = False  # no other job has that daemon
    generation: int = 0  # how many daemons it passed over


class Delay(Struct):
    """The time that it has lost, and how much of that its time limit may get back."""

    time_held: HeldTime = field(default_factory=HeldTime)
    lost_s: float = 0.0  # to its neighbours' load, as estimated
    most_credit_min: int | None = None


class Departure(Struct):
    """A requeue that has been decided."""

    cause: Cause | None  # None: the watcher of another of its nodes knows
    why: str
    comment: str  # its AdminComment from now on
    resumes: bool  # it keeps its work, since it has a lease
    until_s: float = 0.0  # it has this long to save that work, on the monotonic clock
    done: bool = False


class Ending(Struct):
    """Whether sharing cuts it short, and why."""

    departure: Departure | None = None
    cancelled: bool = False  # by us
    out_of_memory_mib: int | None = None  # the room that it had when it ran out
    starved: bool = False  # that was because it shared, and it has not recovered


# In the file, the fields of these parts stand side by side, so no two may have the same name.
# A field can then move between parts while jobs run.
_PARTS = "usage", "environment", "mps", "delay", "ending"


class Record(Struct):
    slurm: Job
    request: Request | None  # None for a job without --colo
    gpus: list[Device]
    usage: Usage
    numbers: list[int] = []  # Slurm's, of its GPUs
    # The rest is for --colo jobs.
    site: Site = Site()
    environment: Environment = field(default_factory=Environment)
    mps: Mps = field(default_factory=Mps)
    delay: Delay = field(default_factory=Delay)
    swap: SwapRecord = field(default_factory=SwapRecord)
    ending: Ending = field(default_factory=Ending)

    @classmethod
    def decode(cls, text: bytes) -> Self:
        fields = msgspec.json.decode(text, type=dict[str, object])
        return msgspec.convert(fields | dict.fromkeys(_PARTS, fields), cls, str_keys=True)

    def encode(self) -> str:
        fields = msgspec.to_builtins(self)
        for part in _PARTS:
            fields |= fields.pop(part)
        return msgspec.json.encode(fields).decode()
