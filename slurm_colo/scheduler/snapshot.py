"""The cluster at one instant: all that the scheduler knows.

What has not changed should be the same object from one snapshot to the next. The scheduler then
skips it, so that a cycle costs little in a large cluster.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from slurm_colo.model import ColoError, Run
from slurm_colo.placement import Demand
from slurm_colo.rpc.messages import GpuStatus, Stops
from slurm_colo.slurm.accounting import AssocLimits
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs
from slurm_colo.slurm.policy import Partition, Preemption
from slurm_colo.slurm.priority import Weights
from slurm_colo.slurm.records import Gpu, Job, Node
from slurm_colo.slurm.request import Binding, Request, is_restored, read_request
from slurm_colo.slurm.reservations import Reservation
from slurm_colo.slurm.tickets import Ticket
from slurm_colo.slurm.topology import Switch


@dataclass(slots=True, eq=False)
class PoolJob:
    """A --colo job, with what its AdminComment says."""

    job: Job
    request: Request | None
    binding: Binding | None = None
    restored: bool = False
    fault: str | None = None  # why it cannot be placed, whatever room there is
    picked: Sequence[Gpu] = ()  # of a running job whose request names no GPU

    @classmethod
    def of(cls, job: Job) -> Self:
        request, fault = None, None
        try:
            if not (request := read_request(job.comment)):
                fault = "its --colo request is gone from AdminComment; cancel and resubmit it"
        except ColoError as error:
            fault = str(error)
        return cls(job, request, job.binding, is_restored(job.comment), fault)


@dataclass(frozen=True, slots=True, eq=False)
class NodeState:
    """The latest word from a node's watcher."""

    gpus: Sequence[GpuStatus]
    runs: Mapping[str, Run] = field(default_factory=dict)  # so far, by job id
    problems: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Site:
    """What Slurm's configuration says. It changes seldom."""

    weights: Weights = field(default_factory=Weights)
    hides_jobs: bool = False
    preemption: Preemption = field(default_factory=Preemption)
    can_change_gpu: bool = True  # Slurm 22.05 adds a job's second GPU number to its first
    forgotten_before_s: float = 0  # Slurm has lost count of the shards of jobs as old as this
    switches: Sequence[Switch] = ()
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    bills: bool = False  # it has the gres by which shared jobs are billed
    private: Collection[str] = ()  # PrivateData
    operators: Collection[int] = ()  # uids


@dataclass(frozen=True, slots=True)
class Failure:
    """Slurm refused an action of the last cycle."""

    action: object
    error: str


@dataclass(frozen=True, slots=True)
class Snapshot:
    now_s: float  # Unix time, to compare with Slurm's
    uptime_s: float  # since the dispatcher started, on a clock that never jumps
    jobs: Sequence[PoolJob]
    nodes: Sequence[Node]
    states: Mapping[str, NodeState]  # of the nodes whose watcher reports
    site: Site = field(default_factory=Site)
    books: AssocLimits | None = None  # None where the site enforces no limits
    reservations: Sequence[Reservation] = ()
    throttles: Mapping[int, int] = field(default_factory=dict)  # by array id, where Slurm was asked
    tickets: Sequence[Ticket] = ()  # on mixed nodes
    ordinary: OrdinaryJobs | None = None  # if it may matter in this cycle
    asked: Collection[int] = ()  # array ids whose submitters wait for a decision
    failures: Sequence[Failure] = ()
    stops: Stops = field(default_factory=Stops)


class DemandUnknownError(ColoError):
    """What a job needs could not be looked up just now."""


class Demands(Protocol):
    """What jobs will ask of a GPU. It is passed in, since a look-up may have to fetch a script."""

    def of(self, job: Job, request: Request, gpu_model: str) -> Demand:
        """May raise DemandUnknownError."""

    def knows(self, job: Job, request: Request) -> bool:
        """Whether `of` would answer without asking Slurm."""

    def kind(self, job: Job) -> object:
        """The same for jobs that are known to run the same program."""
