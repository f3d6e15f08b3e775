"""A GPU job on this node."""

import dataclasses
import errno
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from slurm_colo.atomic import write_whole
from slurm_colo.gpu.nvml import Device
from slurm_colo.guard import Phase, Starved
from slurm_colo.guard.swap import rests
from slurm_colo.model import (
    Role,
)
from slurm_colo.slurm.records import SHARDS_PER_GPU, Job
from slurm_colo.slurm.request import Request
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.jobs.record import Record
from slurm_colo.watcher.observe.pace import Pace
from slurm_colo.watcher.observe.swapping import SwapState

log = logging.getLogger(__name__)

_LIVE = "RUNNING", "CONFIGURING", "RESIZING", "SIGNALING"
_REGISTERS_S = 5.0  # a process with the preload finds a new watcher within this time


@dataclass
class NodeJob:
    """Its record, and what each sample finds anew."""

    folder: Path
    record: Record
    state: str = "RUNNING"  # in Slurm, when last asked
    pids: set[int] = field(default_factory=set)
    gpu_pids: set[int] = field(default_factory=set)
    notices_stops: bool = False  # a shell would take a pause for Ctrl-Z
    util_pct: float | None = None  # its own load, if that is known
    share_pct: float | None = None  # what it got of its GPUs' time
    memory_by_gpu: dict[str, int | None] = field(default_factory=dict)
    busy_pct: float | None = None  # a protected trainer's, by its own word
    gated: bool = False  # all its GPU processes launch their work through the preload
    paced: bool = False  # and so its load and its slowdown are measured
    pace: Pace = field(default_factory=Pace)
    swap: SwapState = field(default_factory=SwapState)
    bare_s: float = 0.0  # for how long it has had a GPU process without the preload
    ran_out: bool = False  # a process died for lack of GPU memory, and the guard has yet to know
    recalled: str | None = None  # why the dispatcher wants its GPU back
    script_ended: bool = False
    leaving: Awaitable[object] | None = None  # the task that sees it off
    notices: list[Awaitable[object]] = field(default_factory=list)  # lines on their way to its log
    unreported: bool = True  # it has samples that the dispatcher lacks

    @classmethod
    def load(cls, folder: Path) -> "NodeJob | None":
        try:
            return cls(folder, Record.decode((folder / "record").read_bytes()))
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
        return ",".join(gpu.uuid for gpu in self.record.mps.served or self.record.gpus)

    @property
    def daemon_name(self) -> str:
        record, mps = self.record, self.record.mps
        generation = f".{mps.generation}" if mps.generation else ""
        gpus = "_".join(str(gpu.index) for gpu in record.gpus)
        return f"{f'j{self.raw_id}' if mps.own_server else gpus}{generation}-{record.slurm.uid}"

    @property
    def server(self) -> str:
        """Jobs with the same one run at once. Any others take turns."""
        return self.daemon_name if self.record.mps.attached else self.record.slurm.job_id

    @property
    def phase(self) -> Phase:
        suspended, departure = self.state in ("SUSPENDED", "STOPPED"), self.record.ending.departure
        if not suspended and self.state not in _LIVE:
            return Phase.ENDING
        if departure or self.record.ending.cancelled:
            return Phase.LEAVING
        return Phase.SUSPENDED if suspended else Phase.RUNNING if self.gpu_pids else Phase.STARTING

    @property
    def memory_mib(self) -> int | None:
        """The most that it holds on any one of its GPUs."""
        return max((mib for mib in self.memory_by_gpu.values() if mib is not None), default=None)

    @property
    def size_mib(self) -> int | None:
        """What it would hold alone: with what is on the host, and what it is waiting to allocate.

        Otherwise a job that waits would look small, and its like would be sent to wait too.
        """
        state = self.swap
        if self.memory_mib is None or state.moving:
            return self.memory_mib
        sizes_mib = (
            round(sum(each) + state.residue_mib.get(uuid, 0))
            for uuid, each in state.amounts.items()
            if each.swapped_mib or each.wanted_mib
        )
        return max([self.memory_mib, *(mib for mib in sizes_mib if mib <= self.gpu.total_mib)])

    @property
    def limited(self) -> bool:
        """Whether it can have had less memory than without --colo."""
        request, shared = self.record.request, self.record.usage.shared
        return bool(request and (request.options.mem_mib or shared or self.borrows))

    @property
    def waits(self) -> bool:
        """Whether its allocations wait for room, in the preload."""
        return self.record.environment.preload is not None and self.bare_s < _REGISTERS_S

    @property
    def swappable(self) -> bool:
        able = not self.swap.fixed and time.monotonic() >= self.swap.stuck_until_s
        return bool(self.record.swap.host_mib) and self.waits and able

    @property
    def dormant(self) -> bool:
        """Whether it has been idle for long enough to be swapped out for any job."""
        return bool(self.record.swap.host_mib) and self.swap.idle_s >= self.record.swap.after_s

    @property
    def bursty(self) -> bool:
        swap, ran_s = self.record.swap, self.ran_s(time.monotonic())
        idles = rests(ran_s, swap.active_s, swap.after_s)
        return bool(swap.host_mib) and (idles or not self.record.slurm.batch)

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
    def pausable(self) -> bool:
        return not (self.serves or self._may_be_saving() or (self.notices_stops and not self.gated))

    def _may_be_saving(self) -> bool:
        """On its --signal, which Slurm sends up to a minute early. A pause could cost it that."""
        request, limit_min = self.record.request, self.record.slurm.time_limit_min
        if not (request and request.warning and limit_min):
            return False
        return self.ran_s(time.monotonic()) >= 60 * (limit_min - 1) - request.warning.lead_s

    def update(self, listed: Job | None) -> None:
        """Take in what can change while it runs. None: Slurm has forgotten it."""
        self.state = listed.state if listed else "COMPLETED"
        if listed:
            self.record.slurm = dataclasses.replace(
                self.record.slurm, requeue=listed.requeue, time_limit_min=listed.time_limit_min
            )

    def starve(self, starved: Starved) -> None:
        self.record.ending.out_of_memory_mib = starved.room_mib
        self.record.ending.starved |= starved.by_sharing
        self.save()

    def expose(self) -> None:
        """From now on its script's end waits for a watcher, even for one that is restarting."""
        self.write("exposed", "")

    def tenant(self, request: Request) -> JobView:
        record = self.record
        return JobView(
            job_id=record.slurm.raw_id,
            uid=record.slurm.uid,
            gpu_uuids=self.uuids,
            options=request.options,
            threads_pct=record.environment.threads_pct,
            pids=frozenset(self.pids),
            gpu_pids=frozenset(self.gpu_pids),
            server=self.server,
            began_s=record.usage.began_s,
            holdable=self.phase.holdable(pausable=self.pausable),
            gated=self.gated,
            leaving=self.phase.departs,
            port=record.environment.port,
            most_credit_min=record.delay.most_credit_min,
            nodes=request.node_count,
            time_held=record.delay.time_held,
        )

    def add_reading(self, now_s: float, passed_s: float, *, held: bool) -> None:
        """A job that is held or suspended does not show its own pace."""
        usage, ending = self.record.usage, self.record.ending
        if ending.starved and (self.memory_mib or 0) > (ending.out_of_memory_mib or 0):
            ending.starved = False  # it has tried again, and got more
        if self.phase is Phase.SUSPENDED:
            usage.suspended_s += passed_s
        elif usage.recording.add(self.ran_s(now_s), None if held else self.util_pct, self.size_mib):
            self.unreported = True
            self.save()

    def arguments(self) -> str | None:
        """The script's arguments, once its first step has begun."""
        if self.record.request and self.record.request.args:
            return self.record.request.args  # what the dispatcher keyed it by
        try:
            return (self.folder / "arguments").read_text(errors="replace")
        except OSError:
            return None

    def save(self) -> None:
        self.write("record", self.record.encode())

    def write(self, name: str, text: str, mode: int = 0o600, uid: int | None = None) -> None:
        try:
            write_whole(self.folder / name, text.encode(), mode, uid)
        except FileNotFoundError:
            pass  # the epilog has just moved the folder
        except OSError as error:
            if error.errno != errno.ENOSPC:  # which is reported once, for the node
                log.warning("cannot write %s: %s", self.folder / name, error.strerror)

    def ran_s(self, now_s: float) -> float:
        return max(0.0, now_s - self.record.usage.began_s - self.record.usage.suspended_s)
