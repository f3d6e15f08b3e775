"""What Slurm says of its jobs, nodes and reservations, read without the dispatcher's code."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slurm_colo.slurm import hostlist

_LIVE = ("RUNNING", "SUSPENDED", "CONFIGURING", "COMPLETING")
# A node takes jobs if its state has only these words. Reservations are weighed by themselves.
_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING", "PLANNED", "POWERED_DOWN"}
_IN_SERVICE |= {"RESERVED", "MAINTENANCE"}


@dataclass(frozen=True)
class Job:
    state: str
    reason: str
    shards: dict[tuple[str, int], int]  # that it holds, by node and GPU number
    numbers: frozenset[int]  # the GPU numbers in its request
    requeued_s: int | None
    record: str
    priority: int = 0
    awaits: frozenset[str] = frozenset()  # the nodes that Slurm keeps for it, if it was restored

    @property
    def holds(self) -> bool:
        return self.state in _LIVE

    @property
    def ended(self) -> bool:
        return not self.holds and self.state not in ("PENDING", "REQUEUED")


@dataclass(frozen=True)
class Node:
    in_service: bool
    free_cpus: int
    free_mem_mib: int
    features: frozenset[str]
    shards: dict[int, int]  # that it has, by GPU number


@dataclass(frozen=True)
class Reservation:
    node: str
    start_s: int
    end_s: int


@dataclass(frozen=True)
class View:
    now_s: float
    jobs: dict[str, Job]
    nodes: dict[str, Node]
    reservations: dict[str, Reservation]


def _records(text: str, first: str) -> Iterator[tuple[dict[str, str], str]]:
    for line in text.splitlines():
        if line.startswith(f"{first}="):
            yield dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))), line


def _shards(gres: str) -> dict[int, int]:
    """Where Slurm picked the GPU, it lists the others too, with 0."""
    return {int(gpu): int(count) for gpu, count in re.findall(r"shard:g(\d+)\W([1-9]\d*)", gres)}


def _held(record: str) -> dict[tuple[str, int], int]:
    return {
        (node, gpu): count
        for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", record)
        for node in hostlist.expand(nodes)
        for gpu, count in _shards(gres).items()
    }


def _awaited(job: dict[str, str], record: str) -> frozenset[str]:
    lists = {job.get(name, "") for name in ("ReqNodeList", "SchedNodeList")} - {"", "(null)"}
    return frozenset(
        n for each in lists if "colo-restored/" in record for n in hostlist.expand(each)
    )


def jobs(ask: Callable[..., str]) -> dict[str, Job]:
    """`ask` runs a command, with times printed in Unix seconds."""
    return {
        job["JobId"]: Job(
            job["JobState"],
            job["Reason"],
            _held(line),
            frozenset(_shards(job.get("TresPerNode", ""))),
            int(job["SubmitTime"]) if int(job["Restarts"]) else None,
            line,
            int(job["Priority"]),
            _awaited(job, line),
        )
        for job, line in _records(ask("scontrol", "-do", "show", "job"), "JobId")
    }


def look(ask: Callable[..., str], now_s: float) -> View:
    listed = jobs(ask)
    nodes = {
        node["NodeName"]: Node(
            set(node["State"].split("+")) <= _IN_SERVICE,
            int(node["CPUTot"]) - int(node["CPUAlloc"]),
            int(node["RealMemory"]) - int(node["AllocMem"]),
            frozenset(node["AvailableFeatures"].split(",")),
            _shards(node["Gres"]),
        )
        for node, _ in _records(ask("scontrol", "-o", "show", "node"), "NodeName")
    }
    reservations = {  # each is of one node
        each["ReservationName"]: Reservation(
            each["Nodes"], int(each["StartTime"]), int(each["EndTime"])
        )
        for each, _ in _records(ask("scontrol", "-o", "show", "reservation"), "ReservationName")
    }
    return View(now_s, listed, nodes, reservations)
