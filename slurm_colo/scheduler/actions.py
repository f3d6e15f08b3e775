"""What a cycle decides. `dispatcher/apply.py` turns these into calls to Slurm."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_colo.placement import Decision
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Binding, Request


class Cause(Enum):
    """Why a job waits. Only NO_ROOM has GPUs kept for it, or earns a ticket."""

    NO_ROOM = auto()
    NOT_READY = auto()  # a hold, a dependency, a begin time, or its array's limit
    LIMIT = auto()  # of its account or QOS
    SLURM = auto()  # Slurm has the job, or has lately refused it or one like it
    FAULT = auto()  # its request cannot be read or met, or a look-up failed


class Wait(NamedTuple):
    job: Job
    cause: Cause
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


class RerankTicket(NamedTuple):
    ticket: Job
    priority: int


class CancelTickets(NamedTuple):
    tickets: Sequence[Job]


Action = Wait | Bind | Park | Recall | Demote | SubmitTicket | RerankTicket | CancelTickets
