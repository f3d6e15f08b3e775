"""What a cycle decides. `dispatcher/apply.py` turns these into calls to Slurm."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_colo.placement import Decision
from slurm_colo.slurm.ordinary_jobs import Queued
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Binding, Request


class WaitCause(Enum):
    """Why a job waits. Only NO_ROOM has GPUs kept for it, or earns a ticket."""

    NO_ROOM = auto()
    NOT_READY = auto()  # a hold, a dependency, a begin time, or its array's limit
    LIMIT = auto()  # of its account or QOS
    SLURM = auto()  # Slurm has the job, or has lately refused it or one like it
    FAULT = auto()  # its request cannot be read or met, or a look-up failed


class Wait(NamedTuple):
    job: Job
    cause: WaitCause
    text: str


class Bind(NamedTuple):
    job: Job
    request: Request
    binding: Binding
    first: bool = False  # Slurm is to start it before any other job
    any_gpu: bool = False  # Slurm picks the GPU as well as the node
    decisions: Sequence[Decision] = ()  # for each GPU, unless it takes them whole unseen


class Park(NamedTuple):
    """Take back a bound job that has not started."""

    job: Job
    reason: str


class Recall(NamedTuple):
    """Have this node's watcher requeue a job whose lease has run out."""

    job: Job
    node: str
    why: str


class Demote(NamedTuple):
    """Undo the top priority that its bind gave a job."""

    job: Job


class SubmitTicket(NamedTuple):
    name: str
    job: Job
    request: Request
    exclude: frozenset[str]
    priority: int
    partition: str = ""
    qos: str | None = None


class RerankTicket(NamedTuple):
    ticket: Job
    priority: int


class CancelTickets(NamedTuple):
    tickets: Sequence[Job]


class Release(NamedTuple):
    """Make a parked job an ordinary one, which Slurm gives whole GPUs."""

    job: Job
    request: Request
    why: str
    exclude: Collection[str] = ()
    on_mixed: bool = False  # it may take mixed nodes, which know its model as a feature
    first: bool = False  # its ticket has won GPUs


class Exclude(NamedTuple):
    """Keep an ordinary job off the nodes that are set aside."""

    queued: Queued
    nodes: Collection[str]


class Defer(NamedTuple):
    """Keep an ordinary job, or these of its tasks, from starting. With 0 seconds, no longer."""

    job: Job
    tasks: Sequence[str]
    seconds: int
    why: str = ""


class Rebill(NamedTuple):
    job: Job


class Expire(NamedTuple):
    """End a job whose account has run out of GPU-minutes."""

    job: Job


_OfTickets = SubmitTicket | RerankTicket | CancelTickets
Action = (
    Wait | Bind | Park | Release | Recall | Demote | Rebill | Expire | Exclude | Defer | _OfTickets
)
