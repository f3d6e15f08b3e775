"""A GPU job on this node."""

import errno
import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_colo.atomic import write_whole
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import (
    SLOWDOWN_BESIDE_INFERENCE,
    SLOWDOWN_BESIDE_TRAINING,
    Latency,
    ProfileKey,
    Role,
    Run,
    Sharing,
)
from slurm_colo.slurm.records import SHARDS_PER_GPU, Job
from slurm_colo.slurm.request import Request
from slurm_colo.watcher.apply.hold.holder import HeldTime
from slurm_colo.watcher.jobs.company import SharingCost
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.observe.recording import Recording
from slurm_colo.watcher.preload.pace import Pace
from slurm_colo.watcher.site import Site
from slurm_colo.watcher.tenant import Tenant

log = logging.getLogger(__name__)

_LIVE = "RUNNING", "CONFIGURING", "RESIZING", "SIGNALING"


class Record(Struct):
    """What a restarted watcher needs in order to carry on without slurmctld."""

    slurm: Job
    request: Request | None  # None for a job without --colo
    gpus: list[Device]
    started_s: float  # Unix time
    began_s: float  # the same moment on the monotonic clock, which cannot jump
    recording: Recording
    numbers: list[int] = []  # Slurm's, of its GPUs
    key: ProfileKey | None = None
    suspended_s: float = 0.0
    shared: bool = False  # whether it ever had a neighbour
    # The rest is for --colo jobs.
    site: Site = Site()
    naming: Naming = Naming.UUIDS
    pci_order: bool = False  # the node's GPUs differ, so CUDA would count the fastest first
    mps: bool = False
    served: list[Device] = []  # the GPUs of its MPS daemon
    generation: int = 0  # how many daemons it passed over
    threads_pct: int = 100
    time_held: HeldTime = msgspec.field(default_factory=HeldTime)
    notices: list[str] = []
    lent: bool = False  # whether it ever shared a GPU on which a job borrowed
    lost_s: float = 0.0  # to its neighbours' load, as estimated
    evicted: str | None = None  # why it is being made to leave
    recalled: bool = False  # it leaves for its lease, which is no setback
    requeued: str | None = None  # why it was
    outgrown: bool = False  # it has been told that it is past its reservation
    port: int | None = None
    preload: str | None = None  # the library's path, if it gets that
    shows_cap: bool = False  # as the GPU's size
    most_credit_min: int | None = None
    latencies: list[Latency] = []
    company: SharingCost = msgspec.field(default_factory=SharingCost)


@dataclass
class NodeJob:
    """Its record, and what each sample finds anew."""

    folder: Path
    record: Record
    state: str = "RUNNING"  # in Slurm, when last asked
    pids: set[int] = field(default_factory=set)
    gpu_pids: set[int] = field(default_factory=set)
    on_terminal: bool = False  # then a shell would take a pause for Ctrl-Z
    util_pct: float | None = None
    memory_mib: int | None = None
    busy_pct: float | None = None  # a protected trainer's, by its own word
    gated: bool = False  # all its GPU processes launch their work through the preload
    paced: bool = False  # and so its load and its slowdown are measured
    pace: Pace = field(default_factory=Pace)
    leaving: bool = False  # this watcher is seeing its eviction through
    unreported: bool = True  # it has samples that the dispatcher lacks

    @classmethod
    def load(cls, folder: Path) -> "NodeJob | None":
        try:
            return cls(folder, msgspec.json.decode((folder / "record").read_bytes(), type=Record))
        except (OSError, ValueError):
            return None

    @property
    def gpu(self) -> Device:
        """The first of its GPUs."""
        return self.record.gpus[0]

    @cached_property
    def uuids(self) -> tuple[str, ...]:
        return tuple(gpu.uuid for gpu in self.record.gpus)

    @property
    def served_uuids(self) -> str:
        return ",".join(gpu.uuid for gpu in self.record.served or self.record.gpus)

    @property
    def daemon_name(self) -> str:
        record = self.record
        generation = f".{record.generation}" if record.generation else ""
        return f"{'_'.join(str(gpu.index) for gpu in record.gpus)}{generation}-{record.slurm.uid}"

    @property
    def server(self) -> str:
        """Jobs with the same one run at once. Any others take turns."""
        return self.daemon_name if self.record.mps else self.record.slurm.job_id

    @property
    def suspended(self) -> bool:
        return self.state in ("SUSPENDED", "STOPPED")

    @property
    def ending(self) -> bool:
        return not self.suspended and self.state not in _LIVE

    @property
    def reserved_mib(self) -> int | None:
        binding = self.record.slurm.binding
        if not binding:
            return None
        return binding.mem_mib or self.gpu.total_mib * binding.shards // SHARDS_PER_GPU

    @property
    def raw_id(self) -> int:
        return self.record.slurm.raw_id

    @property
    def borrowed_mib(self) -> int | None:
        """A borrower's limit."""
        return (binding.limit_mib or None) if (binding := self.record.slurm.binding) else None

    @property
    def borrows(self) -> bool:
        return self.borrowed_mib is not None

    @property
    def lease_s(self) -> int | None:
        return self.record.request.options.lease_s if self.record.request else None

    @property
    def protected(self) -> bool:
        return self.busy_pct is not None

    @property
    def placed_load(self) -> float:
        return binding.util_pct / 100 if (binding := self.record.slurm.binding) else 1

    @property
    def serves(self) -> bool:
        return bool(self.record.request and self.record.request.options.role is Role.INFER)

    @property
    def evictable(self) -> bool:
        listed = self.record.slurm
        return listed.batch and listed.requeue and listed.binding is not None

    @property
    def holdable(self) -> bool:
        on_terminal = self.on_terminal and not self.gated
        return not (on_terminal or self.ending or self.record.evicted or self.serves)

    def tenant(self, request: Request) -> Tenant:
        record = self.record
        return Tenant(
            job_id=record.slurm.raw_id,
            uid=record.slurm.uid,
            gpu_uuids=self.uuids,
            options=request.options,
            threads_pct=record.threads_pct,
            pids=frozenset(self.pids),
            gpu_pids=frozenset(self.gpu_pids),
            server=self.server,
            began_s=record.began_s,
            holdable=self.holdable,
            gated=self.gated,
            leaving=bool(self.ending or record.evicted),
            port=record.port,
            most_credit_min=record.most_credit_min,
            nodes=request.node_count,
            time_held=record.time_held,
        )

    def add_reading(self, now_s: float, passed_s: float, *, held: bool) -> None:
        """A job that is held or suspended does not show its own pace."""
        record = self.record
        if self.suspended:
            record.suspended_s += passed_s
        elif record.recording.add(
            self._ran_s(now_s), None if held else self.util_pct, self.memory_mib
        ):
            self.unreported = True
            self.save()

    def run(self, node: str, until_s: float, out_of_memory_mib: int | None = None) -> Run | None:
        record = self.record
        if record.key is None:
            return None
        return Run(
            run_id=f"{node}-{record.slurm.raw_id}-{record.started_s:.0f}",
            key=record.key,
            started_s=record.started_s,
            duration_s=self._ran_s(until_s),
            interval_s=record.recording.interval_s,
            util_pct=list(record.recording.util_pct),
            peak_mem_mib=record.recording.peak_mem_mib,
            job_id=record.slurm.job_id,
            submitted_s=record.slurm.submit_s,
            gpus=len(record.gpus),
            out_of_memory_mib=out_of_memory_mib,
            sharing=self._sharing(record.request, self._ran_s(until_s)) if record.request else None,
        )

    def _sharing(self, request: Request, ran_s: float) -> Sharing:
        record, company = self.record, self.record.company
        # Beside an SLO a job accepts more unless it said otherwise, and a server has no pace.
        accepted = SLOWDOWN_BESIDE_INFERENCE if company.served else SLOWDOWN_BESIDE_TRAINING
        return Sharing(
            placed_s=binding.bound_s if (binding := record.slurm.binding) else 0,
            resumes=bool(self.lease_s and record.evicted),
            neighbours=list(company.neighbours),
            shared_s=min(company.shared_s, ran_s),
            used_gpu_s=max(ran_s * len(record.gpus) - company.others_gpu_s, 0),
            paused_s=record.time_held.held_s,
            slowed_s=company.slowed_s,
            guessed_s=company.guessed_s,
            slowdown=None if self.serves else request.options.slowdown or accepted,
            reserved_mib=self.borrowed_mib or self.reserved_mib,
            borrowed=self.borrows,
            requeued=record.requeued or record.evicted,
            latencies=list(record.latencies),
        )

    def arguments(self) -> str | None:
        """The script's arguments, once its first step has begun."""
        if self.record.request and self.record.slurm.batch:
            return self.record.request.args  # what the dispatcher keyed it by
        try:
            return (self.folder / "arguments").read_text(errors="replace")
        except OSError:
            return None

    def save(self) -> None:
        self.write("record", msgspec.json.encode(self.record).decode())

    def write(self, name: str, text: str, mode: int = 0o600) -> None:
        try:
            write_whole(self.folder / name, text.encode(), mode)
        except FileNotFoundError:
            pass  # the epilog has just moved the folder
        except OSError as error:
            if error.errno != errno.ENOSPC:  # which is reported once, for the node
                log.warning("cannot write %s: %s", self.folder / name, error.strerror)

    def _ran_s(self, now_s: float) -> float:
        return max(0.0, now_s - self.record.began_s - self.record.suspended_s)
