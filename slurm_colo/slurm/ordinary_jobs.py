"""Ordinary jobs on mixed nodes: the GPUs that they hold, and who is first in line for each node."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_colo.slurm import records
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.commands import listing
from slurm_colo.slurm.constraint import meets
from slurm_colo.slurm.records import Job, Node

_PLACE_FIELDS = ("Partition", "ReqNodes", "ExcNodes", "Feature", "NumNodes")
# The reasons of a job that lacks only room. The last two are given to jobs behind a blocked one.
_RUNNABLE = ("None", "Resources", "Priority", "Nodes required", "ReqNodeNotAvail")


def rank(job: Job) -> tuple[int, int]:
    """Slurm starts the highest first."""
    return job.priority, -job.array_id


def runnable(job: Job) -> bool:
    return job.priority > 0 and not job.dependency and job.reason.startswith(_RUNNABLE)


@dataclass(frozen=True)
class Rivals:
    holding: dict[str, frozenset[int]]  # by node, the GPUs that are held whole, by tickets too
    first: dict[str, Job]  # by node, if any job waits for it


def read_rivals(cluster: Cluster, partition: str, nodes: Sequence[Node]) -> Rivals:
    """The queue is read first: a job that starts meanwhile is counted twice rather than missed."""
    members: dict[str, set[str]] = defaultdict(set)
    names = {node.name for node in nodes}
    for row in listing(("NodeList", "PartitionName"), "sinfo", "--all", "--Node"):
        if row["NodeList"] in names and row["PartitionName"] != partition:
            members[row["PartitionName"]].add(row["NodeList"])
    first: dict[str, Job] = {}
    for job, place in _first_of_each_kind(list(members)):
        allowed = set().union(*(members.get(name, ()) for name in place["Partition"].split(",")))
        if place["ReqNodes"] and place["NumNodes"] == "1":  # a larger job may take others as well
            allowed &= cluster.hosts(place["ReqNodes"])
        if place["ExcNodes"]:
            allowed -= cluster.hosts(place["ExcNodes"])
        for node in nodes:
            if node.name in allowed and meets(job.constraint, node.features):
                first.setdefault(node.name, job)
    return Rivals(read_holding(partition), first)


def read_holding(partition: str) -> dict[str, frozenset[int]]:
    used = listing(("NodeList", "GresUsed"), "sinfo", "--Node", f"--partition={partition}")
    return {row["NodeList"]: records.whole_gpus(row["GresUsed"]) for row in used}


def _first_of_each_kind(partitions: Sequence[str]) -> list[tuple[Job, dict[str, str]]]:
    """Of the runnable jobs that could go to the same nodes, the first. In Slurm's order."""
    if not partitions:
        return []
    fields = tuple(dict.fromkeys((*records.JOB_FIELDS, *_PLACE_FIELDS)))
    query = "squeue", "--all", "--states=PENDING", f"--partition={','.join(partitions)}"
    queue = [(records.read_job(row), row) for row in listing(fields, *query)]
    kinds: dict[object, tuple[Job, dict[str, str]]] = {}
    for job, row in sorted(queue, key=lambda entry: rank(entry[0]), reverse=True):
        if runnable(job):
            kinds.setdefault(tuple(row[field] for field in _PLACE_FIELDS), (job, row))
    return list(kinds.values())
