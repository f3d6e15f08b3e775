"""The site's limits on GPUs, with their use, as slurmctld holds them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from slurm_colo.slurm.policy import Partition, Qos
from slurm_colo.slurm.records import BILLED, SHARDS_PER_GPU, Job

_PAIR = re.compile(r"(\w+)=(\S*)")
_GRES = re.compile(rf"gres/(gpu|shard|{BILLED})(?::([^=,]+))?=(\d+|N)(?:\((\d+)\))?")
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
    account: str = ""  # if the owner is one account

    @property
    def counts_gpus(self) -> bool:
        """Whether it is on the GPUs that several jobs hold together."""
        return self.kind in ("GrpTRES", "MaxTRESPU", "MaxTRESPA")


class Holder(NamedTuple):
    """What decides the limits that a job is under."""

    uid: int
    account: str
    qos: str
    partition: str = ""

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.uid, job.account, job.qos, job.partition)


@dataclass(frozen=True)
class Rules:
    """What changes seldom."""

    partition_qos: Mapping[str, str] = field(default_factory=dict)
    safe: bool = False  # a job starts only if it can end within GrpTRESMins
    overriding: frozenset[str] = frozenset()  # the QOSes that go before the partition's
    factors: Mapping[str, float] = field(default_factory=dict)  # LimitFactor, by QOS
    # By QOS, the GPUs above which Slurm must see a job as it was written, to refuse it or not.
    most_shared: Mapping[str, int] = field(default_factory=dict)


def rules_of(
    config: Mapping[str, str], partitions: Mapping[str, Partition], qoses: Sequence[Qos]
) -> Rules | None:
    """None where the site enforces no limits."""
    if "limits" not in (enforced := config.get("accountingstorageenforce", "").lower().split(",")):
        return None
    return Rules(
        {name: each.qos for name, each in partitions.items()},
        "safe" in enforced,
        frozenset(qos["Name"] for qos in qoses if "OverPartQOS" in qos["Flags"]),
        {qos["Name"]: float(qos["LimitFactor"]) for qos in qoses if qos["LimitFactor"]},
        {qos["Name"]: most for qos in qoses if (most := _most_shared(qos)) is not None},
    )


def _most_shared(qos: Qos) -> int | None:
    if "gres/gpu" in qos["MinTRES"]:  # Slurm would refuse every job that it sees no GPU in
        return 0
    kinds = ("MaxTRES", "MaxTRESPU", "MaxTRESPA", "GrpTRES") * ("DenyOnLimit" in qos["Flags"])
    limits = (limit for kind in kinds for limit in _limits("", f"GrpTRES={qos[kind]}"))
    return min((int(e.most) for e in limits if e.most < math.inf and not e.model), default=None)


def _limits(owner: str, record: str, uid: int | None = None, account: str = "") -> list[Limit]:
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
                billed = entries.get((BILLED, model), ("N", ""))[1]
                shared = int(billed or shards or 0) / SHARDS_PER_GPU
                found.append(
                    Limit(owner, uid, kind, model, allowed, int(used or 0), shared, account)
                )
    return found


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
        """A pending job may list several QOSes or partitions. Then these are the limits of all."""
        if holder not in self._known:
            choices = (
                holder._replace(qos=qos, partition=partition)
                for qos in holder.qos.split(",")
                for partition in holder.partition.split(",")
            )
            found = (limit for choice in choices for limit in self._in_force(choice))
            self._known[holder] = list(dict.fromkeys(found))
        return self._known[holder]

    def _in_force(self, holder: Holder) -> Iterator[Limit]:
        """As in Slurm, a QOS's limit hides the same one of a later QOS and of associations."""
        names = [self.rules.partition_qos.get(holder.partition, ""), holder.qos]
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
        yield from _limits(
            f"account {account} in QOS {name}", entries.get(account, ""), None, account
        )

    def _of_associations(self, holder: Holder) -> Iterator[Limit]:
        account, records = holder.account, self._associations
        own = records.get((account, holder.uid, holder.partition))
        own = own or records.get((account, holder.uid, ""), "")
        yield from _limits(f"its user in account {account}", own, holder.uid)
        for name, record in self._ancestry(account):
            # The user's association has inherited the limits for one job.
            limits = _limits(f"account {name}", record, None, name)
            yield from (limit for limit in limits if limit.kind.startswith("Grp"))

    def accounts_under(self, tops: set[str]) -> set[str]:
        """These, and those below them."""
        accounts = (account for account, uid, _ in self._associations if tops and uid is None)
        return {each for each in accounts if any(name in tops for name, _ in self._ancestry(each))}

    def _ancestry(self, account: str) -> Iterator[tuple[str, str]]:
        while record := self._associations.get((account, None, "")):
            yield account, record
            parent = re.search(r" ParentAccount=(\S.*?)\(\d+\) ", record)
            account = parent[1] if parent else ""
