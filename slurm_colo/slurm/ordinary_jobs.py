"""Ordinary jobs on mixed nodes: the GPUs that they hold, and who is first in line for each node."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from slurm_colo.slurm import records
from slurm_colo.slurm.constraint import hosts, meets
from slurm_colo.slurm.records import Job, Node

_PLACE_FIELDS = ("Partition", "ReqNodes", "ExcNodes", "Feature", "NumNodes")
FIELDS = tuple(dict.fromkeys((*records.JOB_FIELDS, *_PLACE_FIELDS)))
# The reasons of a job that lacks only room. The last two are given to jobs behind a blocked one.
_RUNNABLE = ("None", "Resources", "Priority", "Nodes required", "ReqNodeNotAvail")


def rank(job: Job) -> tuple[int, int]:
    """Slurm starts the highest first."""
    return job.priority, -job.array_id


def runnable(job: Job) -> bool:
    return job.priority > 0 and not job.dependency and job.reason.startswith(_RUNNABLE)


@dataclass(frozen=True)
class OrdinaryJobs:
    holding: Mapping[str, frozenset[int]]  # by node, the GPUs that are held whole, by tickets too
    first: Mapping[str, Job]  # by node, if any job waits for it


def first_in_line(
    rows: Iterable[Mapping[str, str]], members: Mapping[str, Collection[str]], nodes: Sequence[Node]
) -> dict[str, Job]:
    """`rows` are pending jobs' FIELDS, and `members` the names of each partition's nodes."""
    queue = [(job, row) for row in rows if runnable(job := records.read_job(row))]
    first: dict[str, Job] = {}
    seen = set()
    for job, row in sorted(queue, key=lambda entry: rank(entry[0]), reverse=True):
        if (place := tuple(row[field] for field in _PLACE_FIELDS)) in seen:
            continue
        seen.add(place)
        allowed = set().union(*(members.get(name, ()) for name in row["Partition"].split(",")))
        if row["ReqNodes"] and row["NumNodes"] == "1":  # a larger job may take others as well
            allowed &= hosts(row["ReqNodes"])
        allowed -= hosts(row["ExcNodes"])
        for node in nodes:
            if node.name in allowed and meets(job.constraint, node.features):
                first.setdefault(node.name, job)
    return first
