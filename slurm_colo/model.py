"""The words that every part shares."""

import re
from enum import StrEnum
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

Percent = Annotated[float, Meta(ge=0, le=100)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Positive = Annotated[float, Meta(gt=0)]
Signal = Literal["latency", "ttft", "itl"]

SHARDS_PER_GPU = 100  # a job holds one for each percent of a GPU's memory
MOSTLY_IDLE = 0.05  # the share of its life in which such a job uses the GPU
SLOWDOWN_BESIDE_TRAINING = 1.25  # what a job accepts unless it says otherwise
SLOWDOWN_BESIDE_INFERENCE = 2.0
PROTECTED_SLOWDOWN = 1.1  # with this or less, others run only in a trainer's bubbles
QUIET_PCT = 5  # a shared GPU's load up to this counts as each of its jobs' own
SATURATED_PCT = 90  # from this load on, a GPU's jobs may slow each other
MOST_NEIGHBOURS = 100  # that a run names
MOST_LATENCIES = 16

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_SIZE = re.compile(rf"({_NUMBER})([MGT])(?:i?B)?", re.IGNORECASE | re.ASCII)
_SLO = re.compile(rf"(?:(ttft|itl)-)?(?:mean|p({_NUMBER})):({_NUMBER})(ms|s)")


class ColoError(Exception):
    """A fault that a person can mend. The message gives the fault, then the next step."""


class Role(StrEnum):
    TRAIN = "train"
    INFER = "infer"


class Cause(StrEnum):
    """Why a job was requeued."""

    MEMORY = "memory"
    SLOWDOWN = "slowdown"
    SLO = "slo"
    TIME_CREDIT = "time-credit"
    LEASE = "lease"


class Slo(Struct, frozen=True):
    """A latency objective. Without a percentile it is on the mean."""

    target_ms: float
    percentile: float | None = None
    signal: Signal = "latency"

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _SLO.fullmatch(text):
            prefix, rank, amount, unit = match.groups()
            percentile = None if rank is None else float(rank)
            target_ms = float(amount) * (1000 if unit == "s" else 1)
            signals: dict[str | None, Signal] = {"ttft": "ttft", "itl": "itl", None: "latency"}
            if target_ms > 0 and (percentile is None or 0 < percentile < 100):
                return cls(target_ms, percentile, signals[prefix])
        raise ColoError(f"{text!r} is not an SLO; write p99:200ms, mean:1.5s or ttft-p95:500ms")

    @property
    def statistic(self) -> str:
        prefix = "" if self.signal == "latency" else f"{self.signal}-"
        return prefix + ("mean" if self.percentile is None else f"p{self.percentile:g}")

    def __str__(self) -> str:
        return f"{self.statistic}:{self.target_ms:.10g}ms"


class Endpoint(Struct, frozen=True):
    """Where a job serves Prometheus metrics, on its node's loopback."""

    port: int  # 0: the job's COLO_PORT
    path: str = "/metrics"
    metric: str | None = None  # None: recognize the server by its metrics
    labels: tuple[tuple[str, bool, str], ...] = ()  # a name, whether it must match, and a pattern


class Options(Struct, frozen=True):
    """A job's --colo options. None: not given."""

    role: Role = Role.TRAIN
    mem_mib: int | None = None
    util_pct: float | None = None
    threads_pct: int | None = None
    slowdown: float | None = None
    slo: Slo | None = None
    metrics: Endpoint | None = None
    profile: str | None = None
    mps: bool = True
    shares_server: bool = False  # of MPS, with its user's other jobs that ask for the same
    lease_s: int | None = None
    name: str | None = None  # of the service that it is a replica of
    swap: bool = True  # where the site swaps
    swap_after_s: int | None = None
    preload: bool = True  # where the site has turned it on


class ProfileKey(Struct, frozen=True):
    """Whose run it is, of what, and on which GPU model."""

    uid: int
    script: str  # a script's path, a command's leading words, or the --colo-profile name
    arguments: str = ""  # what tells runs of one script apart
    gpu_model: str = ""  # as NVML names it; empty for an import that stands for any model


class Latency(Struct, frozen=True):
    """What a service's SLO measures, over a time in which it had the same neighbours."""

    statistic: Annotated[str, Meta(max_length=40)]  # such as p99
    latency_ms: Amount
    load_pct: Percent  # its own
    others_pct: Percent  # of the other servers on its GPU
    beside_training: bool


class Sharing(Struct, frozen=True, kw_only=True):
    """What a run with --colo had of its GPUs, and what its neighbours cost it."""

    neighbours: Annotated[list[str], Meta(max_length=MOST_NEIGHBOURS)] = []  # job ids
    placed_s: int = 0  # Unix time, the same on each of the job's nodes
    shared_s: Amount = 0.0
    used_gpu_s: Amount = 0.0  # its part of its GPUs' time, which their jobs split evenly
    paused_s: Amount = 0.0
    slowed_s: Amount = 0.0  # lost to its neighbours' load while it ran, by their measured loads
    guessed_s: Amount = 0.0  # the most that it can have lost while loads were not measured
    swaps: int = 0  # how often it was swapped out
    swapped_s: Amount = 0.0
    swap_wait_s: Amount = 0.0  # the part of that in which it wanted its GPU; also in `paused_s`
    swappable: bool | None = None  # whether nearly all its GPU memory could move; None if unknown
    slowdown: float | None = None  # that it accepted
    reserved_mib: int | None = None
    borrowed: bool = False
    billed_pct: int = 100  # of each GPU
    slo: str | None = None  # as in --colo-slo
    requeued: str | None = None  # why sharing had it run again
    cause: Cause | None = None  # of that
    failed: bool = False  # for lack of the memory that it would have had without --colo
    resumes: bool = False  # then its work was kept, since it has a lease
    latencies: Annotated[list[Latency], Meta(max_length=MOST_LATENCIES)] = []


class Run(Struct, frozen=True):
    """What one job did on one GPU."""

    run_id: str  # unique, so that a run sent twice is stored once
    key: ProfileKey
    started_s: float  # Unix time
    duration_s: float
    interval_s: Positive
    util_pct: list[Percent | None]  # None where the load could not be attributed to this job
    peak_mem_mib: int | None
    source: Literal["watcher", "import"] = "watcher"
    job_id: str | None = None
    submitted_s: float | None = None
    gpus: int = 1
    out_of_memory_mib: int | None = None  # the room it had, if it ran out while sharing
    sharing: Sharing | None = None


class SloStatus(Struct, frozen=True):
    """How a running job stands against its SLO."""

    target: str  # as in --colo-slo
    target_ms: float
    state: Literal["waiting", "met", "missed", "unknown", "stale", "unattainable"]
    latency_ms: float | None = None  # the SLO's statistic over recent requests
    note: str | None = None


class ServiceStatus(Struct, frozen=True):
    """Where an inference job serves."""

    name: str | None
    port: int  # its COLO_PORT, until it is ready on any
    state: Literal["starting", "ready", "ending"]
    url: str | None = None  # once it is ready
    host: str = ""  # its node's own name, which tells whose loopback a URL means


def parse_size_mib(text: str) -> int:
    """Read a size such as 12G, 1.5GiB or 512M. As in Slurm, units are powers of 1024."""
    if match := _SIZE.fullmatch(text):
        mib = int(float(match[1]) * 1024 ** "MGT".index(match[2].upper()))
        if mib > 0:
            return mib
    raise ColoError(f"{text!r} is not a size; write a number and M, G or T, such as 12G")


def format_size(mib: float) -> str:
    return f"{round(mib / 1024, 1):g} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text stays text in terminals and logs."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def host_and_port(host: str, port: int) -> str:
    """As in a URL, where an IPv6 address stands in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
