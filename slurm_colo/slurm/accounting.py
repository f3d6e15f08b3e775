"""The site's limits on GPUs, with their use, as slurmctld holds them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_colo.slurm.records import SHARDS_PER_GPU

QOS_FIELDS = ("Name", "Flags", "LimitFactor", "Preempt")

_PAIR = re.compile(r"(\w+)=(\S*)")
_GRES = re.compile(r"gres/(gpu|shard)(?::([^=,]+))?=(\d+|N)(?:\((\d+)\))?")
_MEMBER = re.compile(r"(\S+)=\{(.*?)\}")  # a QOS's entry for one user or account
_NAME_AND_ID = re.compile(r"(.*)\((\d+)\)")
_SCALED = ("GrpTRES", "MaxTRESPJ")  # by a QOS's LimitFactor


class Limit(NamedTuple):
    """On gres/gpu. Amounts are GPUs or GPU-minutes."""

    owner: str  # such as "account physics in QOS normal"
    uid: int | None  # if the owner is one user
    kind: str  # as scontrol spells it, such as MaxTRESPU
    model: str  # "" for any
    most: float
    whole: float  # used by jobs with whole GPUs
    shared: float  # used by jobs with shards


class Holder(NamedTuple):
    """What decides the limits that a job is under."""

    uid: int
    account: str
    qos: str


@dataclass(frozen=True)
class Rules:
    """What changes seldom."""

    partition: str
    partition_qos: str = ""
    safe: bool = False  # a job starts only if it can end within GrpTRESMins
    overriding: frozenset[str] = frozenset()  # the QOSes that go before the partition's
    factors: Mapping[str, float] = field(default_factory=dict)  # LimitFactor, by QOS


def read_qoses(text: str) -> list[list[str]]:
    """The rows that sacctmgr prints for QOS_FIELDS."""
    rows = (line.split("|") for line in text.splitlines())
    return [row for row in rows if len(row) == len(QOS_FIELDS)]


def rules_of(partition: str, shown: str, qoses: Sequence[list[str]], *, safe: bool) -> Rules:
    """`shown`: what scontrol shows of the partition."""
    qos = re.search(r"\bQoS=(\S+)", shown)
    return Rules(
        partition,
        qos[1] if qos else "",
        safe,
        frozenset(name for name, flags, _, _ in qoses if "OverPartQOS" in flags),
        {name: float(factor) for name, _, factor, _ in qoses if factor},
    )


def _limits(owner: str, record: str, uid: int | None = None) -> list[Limit]:
    found = []
    for kind, tres in _PAIR.findall(record):
        if not kind.startswith(("GrpTRES", "MaxTRES")):
            continue
        entries = {(name, model): rest for name, model, *rest in _GRES.findall(tres)}
        most_shards, shards = entries.get(("shard", ""), ("N", ""))
        granted = 0 if most_shards == "N" else int(most_shards) / SHARDS_PER_GPU
        for (name, model), (most, used) in entries.items():
            if name == "gpu" and most != "N":
                # More shards than GPUs is the admin's own word on sharing, which Slurm enforces.
                allowed = float("inf") if granted > int(most) else int(most)
                shared = int(shards or 0) / SHARDS_PER_GPU
                found.append(Limit(owner, uid, kind, model, allowed, int(used or 0), shared))
    return found


def limits_shared_jobs(tres: str) -> bool:
    """Whether the dispatcher holds --colo jobs to a limit that is written so."""
    return any(math.isfinite(limit.most) for limit in _limits("", f"GrpTRES={tres}"))


class AssocLimits:
    """One listing of `scontrol show assoc_mgr`. Only the records that are asked for are parsed."""

    def __init__(self, text: str, rules: Rules) -> None:
        self.size, self.rules = len(text), rules
        self._qoses: dict[str, str] = {}
        self._associations: dict[tuple[str, int | None, str], str] = {}
        self._members: dict[str, dict[object, str]] = {}
        self._known: dict[Holder, list[Limit]] = {}
        for line in text.splitlines():
            if qos := re.match(r"QOS=(.*?)\(\d+\) ", line):
                self._qoses[qos[1]] = line
            elif head := re.match(
                r"ClusterName=\S+ Account=(.*?) UserName=(?:.*?\((\d+)\))? Partition=(\S*)", line
            ):
                self._associations[head[1], int(head[2]) if head[2] else None, head[3]] = line

    def limits(self, holder: Holder) -> list[Limit]:
        """Since 24.11 a job may list several QOSes. Slurm picks one later, so all of them hold."""
        if holder not in self._known:
            choices = (holder._replace(qos=name) for name in holder.qos.split(","))
            found = (limit for choice in choices for limit in self._in_force(choice))
            self._known[holder] = list(dict.fromkeys(found))
        return self._known[holder]

    def _in_force(self, holder: Holder) -> Iterator[Limit]:
        """As in Slurm, a QOS's limit hides the same one of a later QOS and of associations."""
        names = [self.rules.partition_qos, holder.qos]
        if holder.qos in self.rules.overriding:
            names.reverse()
        first: dict[tuple[str, str], Limit] = {}
        for name in names:
            for limit in self._of_qos(name, holder):
                first.setdefault((limit.kind, limit.model), limit)
        yield from first.values()
        factor = next((self.rules.factors[n] for n in names if n in self.rules.factors), 1)
        for limit in self._of_associations(holder):
            if (limit.kind, limit.model) not in first:
                yield limit._replace(most=limit.most * factor) if limit.kind in _SCALED else limit

    def _of_qos(self, name: str, holder: Holder) -> Iterator[Limit]:
        own, _, members = self._qoses.get(name, "").partition(" Account Limits")
        if name not in self._members:
            accounts, _, users = members.partition(" User Limits")
            self._members[name] = dict(_MEMBER.findall(accounts))
            for user, entry in _MEMBER.findall(users):  # 22.05 writes 1000, and later ada(1000)
                uid = int(named[2] if (named := _NAME_AND_ID.fullmatch(user)) else user)
                self._members[name][uid] = entry
        yield from _limits(f"QOS {name}", own)
        entries = self._members[name]
        yield from _limits(f"its user in QOS {name}", entries.get(holder.uid, ""), holder.uid)
        account = holder.account
        yield from _limits(f"account {account} in QOS {name}", entries.get(account, ""))

    def _of_associations(self, holder: Holder) -> Iterator[Limit]:
        account, records = holder.account, self._associations
        own = records.get((account, holder.uid, self.rules.partition))
        own = own or records.get((account, holder.uid, ""), "")
        yield from _limits(f"its user in account {account}", own, holder.uid)
        while record := records.get((account, None, "")):
            # The user's association has inherited the limits for one job.
            limits = _limits(f"account {account}", record)
            yield from (limit for limit in limits if limit.kind.startswith("Grp"))
            parent = re.search(r" ParentAccount=(\S.*?)\(\d+\) ", record)
            account = parent[1] if parent else ""
