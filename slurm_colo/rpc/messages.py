"""Messages to and from the dispatcher."""

from typing import Literal

from msgspec import Struct, field

from slurm_colo.model import Run, ServiceStatus, SloStatus

# Raised whenever a dispatcher can no longer count on what a watcher of the release before does.
PROTOCOL = 3


class JobStatus(Struct, kw_only=True):
    job_id: str  # as squeue writes it: 12, or 12_3 for an array task
    uid: int
    user: str = ""
    name: str = ""
    role: Literal["train", "infer", "whole"] = "whole"  # whole: a job without --colo
    threads_pct: int = 100
    mps: bool = False
    preload: bool = False  # all its GPU processes run under it, so its allocations can wait
    reserved_mib: int | None = None
    borrowed_mib: int | None = None  # a borrower's limit
    memory_mib: int | None = None
    swapped_out: bool = False
    swappable: bool = False  # its memory can move to the host, as far as it has shown yet
    swapped_mib: int = 0  # in the host's memory, so not in `memory_mib`. Of its fullest GPU
    wanted_mib: int = 0  # of its allocations that are waiting for room
    residue_mib: int = 0  # the part of `memory_mib` that cannot move
    idle_s: float = 0.0  # since it last gave a GPU work, on a node that swaps
    dormant: bool = False  # that is long enough for it to be swapped out for any job
    bursty: bool = False  # it is interactive, or has been idle for most of its life
    swaps: int = 0  # how often it was swapped out
    swapped_s: float = 0.0
    swap_wait_s: float = 0.0  # the part of that in which it wanted its GPU
    util_pct: float | None = None
    paused_pct: float = 0.0
    holdable: bool = True  # False for a training job that its watcher will not pause
    protected: bool = False  # a trainer in whose bubbles others may run
    slo: SloStatus | None = None
    service: ServiceStatus | None = None
    placement: str | None = None


class GpuStatus(Struct, kw_only=True):
    node: str
    index: int
    uuid: str
    model: str
    total_mib: int
    memory_mib: int | None = None
    stray_mib: int = 0  # of that, what is known to belong to none of the GPU's jobs
    reserved_mib: int = 0  # for its owners
    lent_mib: int = 0  # to its borrowers
    util_pct: float | None = None  # the share of time in which any kernel ran
    recent_util_pct: list[float | None] = []  # oldest first, a report apart
    links: list[int] = []  # the indexes of the GPUs that it has NVLink to
    pool: bool = False
    usable: bool = True
    preload: bool = False  # its node has proved the preload, and gives it to new jobs
    swap_mib: int = 0  # the host's memory for this GPU; 0 until its node has proved that it swaps
    limits: bool = True  # False if neither MPS nor the preload holds its jobs, so it is not shared
    sharing: Literal["mps", "time-sliced"] | None = None
    problem: str | None = None
    jobs: list[JobStatus] = []


class NodeReport(Struct):
    """What a watcher sees. Route: report."""

    node: str
    gpus: list[GpuStatus]
    running: list[Run] = []  # the samples so far, of the jobs that have new ones
    finished: list[Run] = []  # sent until a reply confirms them
    problems: list[str] = []
    protocol: int = 0


class Receipt(Struct):
    """The reply to a report. The node keeps every other finished run, and sends it again."""

    stored: list[str]  # run ids
    recalled: dict[str, str] = {}  # jobs whose lease has run out and that must leave, and why


class Waiting(Struct):
    job_id: str
    uid: int
    user: str
    name: str
    reason: str
    submitted_s: int | None = None
    place: int | None = None  # among its partition's --colo jobs that wait for room, from 1
    start_s: int | None = None  # if every job before it runs alone, and to its time limit


class Totals(Struct):
    """The whole pool, whatever PrivateData hides."""

    pool_gpus: int = 0
    used_gpus: int = 0
    running_jobs: int = 0
    saved_gpus: int = 0
    waiting_jobs: int = 0


class Status(Struct):
    """The cluster as colo-status shows it. Route: status."""

    gpus: list[GpuStatus]
    waiting: list[Waiting]
    problems: list[str]
    totals: Totals = field(default_factory=Totals)


class Stops(Struct, frozen=True):
    """Where an operator has stopped new sharing."""

    everywhere: bool = False
    nodes: frozenset[str] = frozenset()
    accounts: frozenset[str] = frozenset()
    submissions: bool = False  # new jobs are left to Slurm


class StopSharing(Struct):
    """Route: stop. The reply is all that is stopped afterwards."""

    stops: Stops
    resume: bool = False


class SiteInfo(Struct):
    """What the site has turned on. Route: site."""

    shares: bool  # False while it only observes
    partitions: list[str]  # those with GPUs that share
    mixed: bool
    by_default: list[str]
    lend: bool
    preload: bool
    share_with: str
    may_set_slo: bool  # the caller
    stops: Stops


class Decide(Struct):
    """Place this job now if it can be placed. Route: decide. The reply is a line of text."""

    job_id: int
