"""Jobs and nodes, read from the text that squeue and sinfo print."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from slurm_colo.model import SHARDS_PER_GPU as SHARDS_PER_GPU
from slurm_colo.model import ColoError, parse_size_mib
from slurm_colo.slurm.job_id import JobId
from slurm_colo.slurm.request import Binding, has_request, is_restored, read_binding, read_request

Gpu = tuple[str, int]  # its node and number

_WRONG_NODE = ("BadConstraints", "ReqNodeNotAvail", "Nodes required")  # the words vary by release

TOP_PRIORITY = 2**32 - 3  # the two numbers above it mean unset and infinite
PARKED = 2**32 - 1  # as in colo.lua: the begin time that Slurm shows as Unknown
PARKED_S = 5 * 365 * 86400  # a begin time about as far ahead parks a job too
BILLED = "colo"  # the gres by which a shared job is billed, in hundredths of a GPU
ALONE = "colo-alone"  # the feature of a node whose GPUs must each have one job only
_START_S = 10  # in which Slurm starts a job that has room

JOB_FIELDS = (
    *("JobID", "JobArrayID", "ArrayJobID", "UserID", "UserName", "Name", "State"),
    *("Reason", "PriorityLong", "tres-alloc", "EligibleTime", "SubmitTime", "TimeLimit"),
    *("Dependency", "Feature", "BatchFlag", "Command", "WorkDir", "admin_comment"),
    *("Account", "QOS", "Nice", "tres-per-node", "NodeList", "Reservation", "Licenses", "MinTime"),
    *("Requeue", "Partition", "RestartCnt", "StartTime"),
)
NODE_FIELDS = (
    *("NodeList", "StateLong", "CPUsState", "Memory", "AllocMem", "Features", "Gres", "GresUsed"),
    *("PartitionName", "Available"),
)

ANY_NODE = "*"  # in a binding that leaves the choice of node to Slurm

_IN_SERVICE = "(idle|mixed|allocated|completing|planned|reserved|maint)"
_USABLE, _ASLEEP = re.compile(f"{_IN_SERVICE}[$+-]?"), re.compile(f"{_IN_SERVICE}[~#]")


@dataclass(frozen=True)
class Job:
    raw_id: int  # pending tasks of an array share theirs
    job_id: str  # 12, 12_3 or 12+0
    array_id: int
    uid: int
    user: str
    name: str
    state: str
    reason: str
    priority: int
    cpus: int  # on each of its nodes, as is the next
    mem_mib: int
    eligible_s: int
    submit_s: int
    time_limit_min: int | None
    dependency: str
    constraint: str
    batch: bool
    command: str
    work_dir: str
    comment: str
    account: str
    qos: str
    nice: int
    gres: str
    node: str = ""  # where it runs, as a hostlist
    reservation: str = ""  # one name, or several with commas
    licenses: str = ""
    time_min_min: int | None = None  # --time-min
    requeue: bool = False
    partition: str = ""  # until it starts it may list several, with commas
    restarts: int = 0
    start_s: int = field(default=0, compare=False)  # while it is pending, as Slurm expects
    tier: int = 0  # the highest PriorityTier among them, which squeue does not tell

    @property
    def task(self) -> int | None:
        """Its number in its array."""
        return found.task if (found := JobId.read(self.job_id)) else None

    @property
    def binding(self) -> Binding | None:
        return read_binding(self.comment)

    @property
    def restartable(self) -> bool:
        """Whether we may requeue it. `scontrol update Requeue=0` withdraws the user's consent."""
        try:
            request = read_request(self.comment) if self.batch and self.requeue else None
        except ColoError:
            return False
        if request is None or request.options.lease_s:
            return request is not None
        return request.consent and not request.options.shares_server  # its end could fail others

    @property
    def pinned_gpus(self) -> frozenset[int]:
        """The GPU numbers in its request. On Slurm 22.05 a bind to others would add to them."""
        return frozenset(map(int, re.findall(r"shard:g(\d+)", self.gres)))

    @property
    def partitions(self) -> list[str]:
        return self.partition.split(",")

    @property
    def holds_shards(self) -> bool:
        """Or has asked for them."""
        return "shard" in self.gres

    @property
    def pending(self) -> bool:
        return self.state == "PENDING"

    @property
    def holds_nodes(self) -> bool:
        return self.state in ("CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "COMPLETING")

    @property
    def held(self) -> bool:
        return self.priority == 0

    @property
    def misdirected(self) -> bool:
        """Whether it was sent to a node that no longer suits it, or that is out of service.

        We never name a node without its GPUs, and Slurm 22.05 lets no job name them later.
        """
        sent = bool(self.pinned_gpus) and bool(self.binding or is_restored(self.comment))
        return self.pending and self.reason.startswith(_WRONG_NODE) and sent

    def lingers(self, now_s: float) -> bool:
        """Whether it was restored to GPUs by number, and Slurm did not start it at once."""
        sent = self.pending and is_restored(self.comment) and not self.parked(now_s)
        return sent and bool(self.pinned_gpus) and abs(now_s - self.eligible_s) > _START_S

    def delayed(self, now_s: float) -> bool:
        """Whether its begin time is yet to come, as after a requeue."""
        return self.eligible_s > now_s + 5

    def parked(self, now_s: float) -> bool:
        return self.pending and self.eligible_s > now_s + PARKED_S / 5


@dataclass(frozen=True)
class Node:
    name: str
    state: str
    free_cpus: int
    free_mem_mib: int
    features: frozenset[str]
    pool_gpus: frozenset[int]  # N for each shard type gN
    cpus: int
    mem_mib: int
    partitions: frozenset[str] = frozenset([""])  # those that start jobs
    held_whole: frozenset[int] = frozenset()  # of its pool GPUs
    gpus: int = 0  # of any type
    free_gpus: int = 0
    models: frozenset[str] = frozenset()  # its GPUs' types

    @property
    def usable(self) -> bool:
        return _USABLE.fullmatch(self.state) is not None

    @property
    def asleep(self) -> bool:
        """Powered down or still powering up. Slurm wakes it for a job."""
        return _ASLEEP.fullmatch(self.state) is not None


def output_format(fields: Sequence[str], secret: str) -> str:
    """Users' text may hold any character, so cells end in a word that they cannot guess."""
    return ",".join(f"{name}:0|{secret}|" for name in fields).removesuffix("|") + "#"


def lines(text: str, secret: str) -> list[str]:
    """Without the secret, so that a line that has not changed reads the same in each listing."""
    *found, rest = text.replace(f"|{secret}|", "\0").split(f"|{secret}#\n")
    if rest:
        raise ColoError("Slurm printed a listing that was cut short; it will be read again")
    return found


def row(line: str, fields: Sequence[str]) -> dict[str, str]:
    cells = ("" if cell in ("(null)", "N/A") else cell for cell in line.split("\0"))
    return dict(zip(fields, cells, strict=True))


def _whole(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _minutes(text: str) -> int | None:
    """Of [[DAYS-]HOURS:]MINUTES:SECONDS. None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", text)
    if not match:
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def read_job(row: Mapping[str, str]) -> Job:
    tres = dict(item.partition("=")[::2] for item in row["tres-alloc"].split(","))
    nodes = _whole(tres.get("node", "")) or 1
    mem_mib = parse_size_mib(tres["mem"]) if tres.get("mem", "0").strip("0M") else 0
    return Job(
        raw_id=int(row["JobID"]),
        job_id=row["JobArrayID"],
        array_id=_whole(row["ArrayJobID"]) or int(row["JobID"]),
        uid=int(row["UserID"]),
        user=row["UserName"],
        name=row["Name"],
        state=row["State"],
        reason=row["Reason"],
        priority=_whole(row["PriorityLong"]),
        cpus=math.ceil(_whole(tres.get("cpu", "")) / nodes) or 1,
        mem_mib=math.ceil(mem_mib / nodes),
        eligible_s=PARKED if row["EligibleTime"] == "Unknown" else _whole(row["EligibleTime"]),
        submit_s=_whole(row["SubmitTime"]),
        time_limit_min=_minutes(row["TimeLimit"]),
        dependency=row["Dependency"],
        constraint=row["Feature"],
        batch=_whole(row["BatchFlag"]) > 0,
        command=row["Command"],
        work_dir=row["WorkDir"],
        comment=row["admin_comment"],
        account=row["Account"],
        qos=row["QOS"],
        nice=int(row["Nice"] or 0),
        gres=row["tres-per-node"],
        node=row["NodeList"],
        reservation=row["Reservation"],
        licenses=row["Licenses"],
        time_min_min=_minutes(row["MinTime"]) or None,
        requeue=_whole(row["Requeue"]) > 0,
        partition=row["Partition"],
        start_s=_whole(row["StartTime"]),
        restarts=_whole(row["RestartCnt"]),
    )


BLANK_JOB = read_job(dict.fromkeys(JOB_FIELDS, "") | {"JobID": "0", "UserID": "0"})


def is_ours(job: Job) -> bool:
    """Whether it is a --colo job, even if another tool has overwritten its request."""
    parked = job.pending and job.eligible_s == PARKED
    return has_request(job.comment) or bool(job.pinned_gpus) or parked


def whole_gpus(gres: str) -> frozenset[int]:
    """The numbers of the pool GPUs that a node's GresUsed, or a job's GRES, shows as held whole."""
    return frozenset(map(int, re.findall(r"\bgpu:g(\d+):1\b", gres)))


def _gpu_counts(gres: str) -> list[tuple[str, int]]:
    found = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=[,(]|$)", gres)
    return [(model, int(count)) for model, count in found]


def read_nodes(rows: Iterable[Mapping[str, str]]) -> list[Node]:
    """sinfo lists a node once for each of its partitions."""
    by_name: dict[str, list[Mapping[str, str]]] = {}
    for each in rows:
        by_name.setdefault(each["NodeList"], []).append(each)
    return [
        _read_node(own[0], (e["PartitionName"] for e in own if e["Available"] in ("up", "drain")))
        for own in by_name.values()
    ]


def _read_node(row: Mapping[str, str], partitions: Iterable[str]) -> Node:
    counts = _gpu_counts(row["Gres"])
    gpus = sum(count for _, count in counts)
    _, idle, _, total = map(int, row["CPUsState"].split("/"))  # allocated/idle/other/total
    return Node(
        name=row["NodeList"],
        state=row["StateLong"],
        free_cpus=idle,
        free_mem_mib=_whole(row["Memory"]) - _whole(row["AllocMem"]),
        features=frozenset(row["Features"].split(",")),
        pool_gpus=frozenset(map(int, re.findall(rf"shard:g(\d+):{SHARDS_PER_GPU}\b", row["Gres"]))),
        cpus=total,
        mem_mib=_whole(row["Memory"]),
        partitions=frozenset(partitions),
        held_whole=whole_gpus(row["GresUsed"]),
        gpus=gpus,
        free_gpus=gpus - sum(count for _, count in _gpu_counts(row["GresUsed"])),
        models=frozenset(model for model, _ in counts),
    )
