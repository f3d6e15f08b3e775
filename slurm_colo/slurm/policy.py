"""The site's partitions and QOSes: who goes first, who preempts whom, and what is priced."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.constraint import hosts
from slurm_colo.slurm.records import BILLED, Job

QOS_FIELDS = (
    *("Name", "Flags", "LimitFactor", "Preempt", "PreemptMode"),
    *("MinTRES", "MaxTRES", "MaxTRESPU", "MaxTRESPA", "GrpTRES"),
)
Qos = Mapping[str, str]  # by QOS_FIELDS


class Partition(NamedTuple):
    tier: int = 1
    qos: str = ""
    preempt_mode: str = "off"
    priced: bool = False  # its billing weighs shared GPUs
    nodes: frozenset[str] = frozenset()


def read_partitions(text: str) -> dict[str, Partition]:
    """Of `scontrol --oneliner show partition`."""
    return {
        line["PartitionName"]: Partition(
            int(line["PriorityTier"]),
            line["QoS"].replace("N/A", ""),
            line["PreemptMode"].lower(),
            f"gres/{BILLED}" in line["TRESBillingWeights"].lower(),
            hosts(line["Nodes"]),
        )
        for line in map(Pairs, text.splitlines())
        if line["PriorityTier"].isdecimal()
    }


def read_qoses(text: str) -> list[Qos]:
    """The rows that sacctmgr prints for QOS_FIELDS."""
    rows = (line.split("|") for line in text.splitlines())
    return [dict(zip(QOS_FIELDS, row, strict=True)) for row in rows if len(row) == len(QOS_FIELDS)]


def read_operators(text: str) -> frozenset[int]:
    """The uids of Slurm's operators and admins, from `scontrol -o show assoc_mgr flags=users`."""
    pattern = r"^UserName=\S*\((\d+)\) .* AdminLevel=(?:Operator|Administrator)"
    return frozenset(map(int, re.findall(pattern, text, re.M)))


@dataclass(frozen=True)
class Preemption:
    """By QOS or by partition. Suspending a job frees no GPU, so that counts as none."""

    by_qos: bool = True
    victims: Mapping[str, Collection[str]] = field(default_factory=dict)  # by the preemptor's
    requeued: Collection[str] = ()  # the victims that are requeued, not cancelled

    @classmethod
    def of(
        cls, config: Mapping[str, str], partitions: Mapping[str, Partition], qoses: Iterable[Qos]
    ) -> Self:
        kind, usual = config.get("preempttype"), config.get("preemptmode", "").lower()
        modes, above = {}, {}
        if kind == "preempt/qos":
            for qos in qoses:
                modes[qos["Name"]] = qos["PreemptMode"].lower().replace("cluster", usual)
                above[qos["Name"]] = qos["Preempt"].split(",")
        elif kind == "preempt/partition_prio":
            for name, high in partitions.items():
                modes[name] = high.preempt_mode
                lower = (each for each in partitions.items() if each[1].tier < high.tier)
                above[name] = [each for each, low in lower if not low.nodes.isdisjoint(high.nodes)]
        ended = {name for name, mode in modes.items() if re.search("requeue|cancel", mode)}
        victims = {name: found for name in above if (found := ended.intersection(above[name]))}
        requeued = {name for each in victims.values() for name in each if "requeue" in modes[name]}
        return cls(kind == "preempt/qos", victims, requeued)

    def __bool__(self) -> bool:
        return bool(self.victims)

    def classes(self, job: Job) -> list[str]:
        """Its QOS or its partition, of which a pending job may list several."""
        return (job.qos if self.by_qos else job.partition).split(",")

    def victims_of(self, job: Job) -> set[str]:
        return {each for name in self.classes(job) for each in self.victims.get(name, ())}

    def requeues(self, job: Job) -> bool:
        """Whether the site may requeue the job for another, wherever it comes to run."""
        return all(name in self.requeued for name in self.classes(job))
