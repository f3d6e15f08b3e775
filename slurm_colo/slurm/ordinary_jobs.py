"""Jobs without --colo: the GPUs that they hold, and who is first in line for each node."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from slurm_colo.slurm import records
from slurm_colo.slurm.constraint import hosts, meets
from slurm_colo.slurm.records import Job, Node

_PER = ("tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
FIELDS = tuple(dict.fromkeys((*records.JOB_FIELDS, *_PER, "ReqNodes", "NumNodes")))
# The reasons of a job that lacks only room. The last two are given to jobs behind a blocked one.
_RUNNABLE = ("None", "Resources", "Priority", "Nodes required", "ReqNodeNotAvail")

Rank = tuple[int, int, int]


def rank(job: Job) -> Rank:
    """Slurm starts the highest first."""
    return job.tier, job.priority, -job.array_id


def runnable(job: Job) -> bool:
    return job.priority > 0 and not job.dependency and job.reason.startswith(_RUNNABLE)


class Queued(NamedTuple):
    """A pending job, or the pending tasks of an array."""

    job: Job
    gpus: int = 1  # in all. Without accounting, Slurm tells only whether there are any
    only: str = ""  # the nodes that it is held to
    exclude: str = ""

    @classmethod
    def read(cls, row: Mapping[str, str], exclude: str) -> Self:
        total = re.search(r"gres/gpu=(\d+)", row["tres-alloc"])
        named = any(re.search(r"\bgpu\b(?![^,]*[:=]0(,|$))", row[field]) for field in _PER)
        only = row["ReqNodes"] if row["NumNodes"] == "1" else ""  # a larger job may take others too
        return cls(records.read_job(row), int(total[1] if total else named), only, exclude)

    @property
    def tasks(self) -> list[str]:
        number, _, ranges = self.job.job_id.partition("_[")
        found = task_numbers(ranges.removesuffix("]").partition("%")[0]) if ranges else ()
        return [f"{number}_{task}" for task in found] or [self.job.job_id]


def task_numbers(ranges: str) -> Iterable[int]:
    """Of a list such as 1,4-6,10-20:5."""
    for item in ranges.split(","):
        span, _, step = item.partition(":")
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1, int(step or 1))


@dataclass(frozen=True)
class OrdinaryJobs:
    holding: Mapping[str, frozenset[int]]  # by node, the GPUs that are held whole, by tickets too
    first: Mapping[str, Job]  # by node, if any job waits for it
    queue: Sequence[Queued] = ()  # in Slurm's order
    nodes: Sequence[Node] = ()  # the GPU nodes that do not share

    @classmethod
    def of(cls, queue: Iterable[Queued], nodes: Sequence[Node]) -> Self:
        ordered = sorted(queue, key=lambda each: rank(each.job), reverse=True)
        shared = [node for node in nodes if node.pool_gpus]
        # Until it has registered with a new slurmctld, a node that shares shows no shards.
        others = [n for n in nodes if not (n.pool_gpus or "g0" in n.models)]
        first = _first_in_line(ordered, shared)
        first |= _first_in_line((each for each in ordered if each.gpus), others)
        return cls({node.name: node.held_whole for node in shared}, first, ordered, others)


def _first_in_line(queue: Iterable[Queued], nodes: Sequence[Node]) -> dict[str, Job]:
    first: dict[str, Job] = {}
    seen = set()
    for job, _, only, exclude in queue:
        if not runnable(job) or (place := (job.partition, only, exclude, job.constraint)) in seen:
            continue
        seen.add(place)
        for node in nodes:
            if (
                not node.partitions.isdisjoint(job.partitions)
                and (not only or node.name in hosts(only))
                and node.name not in hosts(exclude)
                and meets(job.constraint, node.features)
            ):
                first.setdefault(node.name, job)
    return first
