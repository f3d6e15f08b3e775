"""The processes that have the preload, and what they say. preload/line.c lists the messages."""

import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurm_colo.model import Role
from slurm_colo.watcher.apply.hold.gate import Gate
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.observe.pace import Work
from slurm_colo.watcher.sessions.job_socket import Inbox, JobSocket, Peer
from slurm_colo.watcher.sessions.mover import Mover
from slurm_colo.watcher.sessions.page import GPUS, PROTOCOL, SLOTS, Page, Slot, SwapSlot, make_page
from slurm_colo.watcher.sessions.pipeline import Pipeline

log = logging.getLogger(__name__)

BOUND_US = 2000
_LONGEST_STEP_NS = 60 * 10**9  # a counter that gains more between two readings is corrupt
_SAME_WAIT_S = 1.0  # a process that waits for room asks ten times as often


class Shortage(NamedTuple):
    """An allocation that waits, because the GPU is full."""

    job_id: int
    gpu_uuid: str
    wanted_mib: int
    since_s: float


class Refusals(NamedTuple):
    """The allocations that a job was refused for lack of memory, by its own account."""

    times: int
    # The rest is of the last one.
    at_s: float  # on the monotonic clock
    wanted_mib: int
    by_cap: bool  # the job's own cap refused it. Otherwise the GPU was full, or MPS's limit reached
    later_mib: int  # the largest allocation that the same process got afterwards; 0 for none

    @property
    def recovered(self) -> bool:
        return self.later_mib > 0


def _mib(size_bytes: int) -> int:
    return -(-size_bytes // 2**20)


@dataclass
class _Process:
    number: int
    slot: Slot
    busy: bool | None = None
    short_since_s: float = 0.0
    asked_s: float = 0.0
    counted_ns: dict[str, list[int]] = field(default_factory=dict)

    def gain_s(self, counter: str) -> float:
        now_ns, before_ns = getattr(self.slot, counter)[:], self.counted_ns.get(counter, [0] * GPUS)
        self.counted_ns[counter] = now_ns
        gains_ns = (now - before for now, before in zip(now_ns, before_ns, strict=True))
        return float(sum(gain for gain in gains_ns if 0 < gain < _LONGEST_STEP_NS)) / 1e9


class _Job:
    def __init__(self, tenant: JobView, registry: "Registry") -> None:
        self.tenant, self._registry = tenant, registry
        self.inbox = Inbox(self)
        self.processes: dict[Peer, _Process] = {}
        self.busy: bool | None = None
        self._page: Page
        self._page, self._file = make_page(tenant.gpu_uuids)
        self.mover = Mover(
            self._page.swap,
            tenant.gpu_uuids,
            lambda: [p.number for p in [*self.processes.values()]],
        )

    def update(self, tenant: JobView, neighbours: Sequence[JobView]) -> None:
        self.tenant, page = tenant, self._page
        yields = any(
            o.options.slo or (o.lends_bubbles and not tenant.lends_bubbles) for o in neighbours
        )
        page.bound_us = BOUND_US if yields and tenant.options.role is Role.TRAIN else 0
        page.serves = bool(tenant.options.slo and neighbours)
        page.lends = tenant.lends_bubbles
        page.alone = not neighbours

    def heard(self, peer: Peer, words: list[bytes]) -> None:
        process = self.processes.get(peer)
        with suppress(ValueError, LookupError):
            match words:
                case [b"hello", protocol] if protocol == PROTOCOL and not process:
                    self._register(peer)
                case [b"busy" | b"idle" as state] if process:
                    process.busy = state == b"busy"
                case [b"bubble", column, place] if process and int(column) >= 0 and self._pipeline:
                    self._pipeline.idle(peer, self.tenant.gpu_uuids[int(column)], int(place))
                case [b"work", column, length_us] if process and self._pipeline:
                    uuid = self.tenant.gpu_uuids[int(column)]
                    self._pipeline.busy(peer, float(length_us) / 1e6, uuid)
                case [b"wake" | b"moved"] if process:
                    self._registry.on_swap()
                case [b"room", call, column, size] if process:
                    coming = int(column) >= 0 and self._ask(process, int(column), int(size))
                    process.slot.tell("room", (2 * int(call) + coming) % 2**32)

    def left(self, peer: Peer) -> None:
        if process := self.processes.pop(peer, None):
            process.slot.clear()
            self._page.swap.slots[process.number] = SwapSlot()
            self._registry.on_swap()
        if self._pipeline:
            self._pipeline.left(peer)

    def caught_up(self) -> None:
        if self._pipeline:
            self._pipeline.decide()
        said = [process.busy for process in self.processes.values() if process.busy is not None]
        if self.busy != (busy := max(said, default=None)):
            self.busy = busy
            self._registry.on_busy(self.tenant.job_id, self.busy)

    def refusals(self) -> Refusals | None:
        last = self._page.refusals
        at_s = min(last.at_ns / 1e9, time.monotonic())
        found = Refusals(
            last.count, at_s, _mib(last.bytes), bool(last.by_cap), _mib(last.later_bytes)
        )
        return found if found.times else None

    def close(self) -> None:
        self.inbox.close()
        self._page.bound_us = self._page.serves = self._page.lends = 0
        for peer in list(self.processes):
            self.left(peer)
        os.close(self._file)

    @property
    def _pipeline(self) -> Pipeline | None:
        return self._registry.pipeline_of(self.tenant.job_id)

    def _register(self, peer: Peer) -> None:
        number = sorted(set(range(SLOTS)) - {each.number for each in self.processes.values()})[0]
        slot = self._page.slots[number]
        slot.clear()
        self._registry.on_hello()
        with suppress(OSError):  # it has left
            message = f"slot {number}".encode()
            socket.send_fds(peer.connection, [message], [self._file], socket.MSG_NOSIGNAL)
            self.processes[peer] = _Process(number, slot)

    def _ask(self, process: _Process, column: int, size_bytes: int) -> bool:
        now_s = time.monotonic()
        if now_s > process.asked_s + _SAME_WAIT_S:
            process.short_since_s = now_s
        process.asked_s = now_s
        tenant, wanted_mib = self.tenant, _mib(size_bytes)
        shortage = Shortage(
            tenant.job_id, tenant.gpu_uuids[column], wanted_mib, process.short_since_s
        )
        return 0 < size_bytes < 2**64 and self._registry.make_room(shortage)


class Registry:
    def __init__(
        self,
        path: Path,
        job_of: Callable[[int], int | None],
        on_busy: Callable[[int, bool | None], None],
        pipeline_of: Callable[[int], Pipeline | None] = lambda _: None,
    ) -> None:
        """`on_busy` learns whether a job with an SLO has work on its GPUs, or None if unknown."""
        self.on_busy, self.pipeline_of = on_busy, pipeline_of
        self.make_room: Callable[[Shortage], bool] = lambda _: False  # whether room is coming
        self.on_swap: Callable[[], None] = lambda: None  # a job wants to wake, or a move has ended
        self.on_hello: Callable[[], None] = lambda: None  # before a process is given its page
        self._path, self._job_of = path, job_of
        self._tenants: dict[int, JobView] = {}
        self._jobs: dict[int, _Job] = {}  # those of which a process has called
        self._socket: JobSocket | None = None

    def listen(self) -> None:
        """Call it again if the socket's file was deleted."""
        old, self._socket = self._socket, None
        if old:
            old.close()
        self._socket = JobSocket(self._path, self._inbox_of)

    def intact(self) -> bool:
        return self._path.exists()

    def close(self) -> None:
        self.sync([])
        if self._socket:
            self._socket.close()

    def sync(self, tenants: Sequence[JobView]) -> None:
        self._tenants = {tenant.job_id: tenant for tenant in tenants}
        for job_id, job in list(self._jobs.items()):
            tenant = self._tenants.get(job_id)
            if tenant and tenant.gpu_uuids == job.tenant.gpu_uuids:
                self._update(job, tenant)
            else:
                self._jobs.pop(job_id).close()

    def gate(self, job_id: int, pid: int) -> Gate:
        return Gate(pid, lambda: self._slot(job_id, pid))

    def mover(self, job_id: int) -> Mover | None:
        return job.mover if (job := self._jobs.get(job_id)) else None

    def governs(self, job_id: int, pids: frozenset[int] | set[int]) -> bool:
        """Whether these, which must be some, all launch their work through the preload."""
        return bool(pids) and all(self._slot(job_id, pid) is not None for pid in pids)

    def knows(self, job_id: int, pids: set[int]) -> bool:
        """Whether all of these have the preload."""
        job = self._jobs.get(job_id)
        return pids <= {peer.pid for peer in (job.processes if job else ())}

    def take_work(self, job_id: int) -> Work:
        """Since the last call."""
        if not (job := self._jobs.get(job_id)):
            return Work(0, 0)
        processes, gpus = job.processes.values(), len(job.tenant.gpu_uuids)
        return Work(
            *(sum(p.gain_s(name) for p in processes) / gpus for name in ("work_ns", "taken_ns"))
        )

    def refusals(self, job_id: int) -> Refusals | None:
        """None if there were none. They outlast the job's processes, until `sync` drops the job."""
        return job.refusals() if (job := self._jobs.get(job_id)) else None

    def _slot(self, job_id: int, pid: int) -> Slot | None:
        """A process that counts no launch may be using calls that the library does not know."""
        job = self._jobs.get(job_id)
        for peer, process in job.processes.items() if job else ():
            if peer.pid == pid and process.slot.launches:
                return process.slot
        return None

    def _update(self, job: _Job, tenant: JobView) -> None:
        gpus, others = set(tenant.gpu_uuids), self._tenants.values()
        job.update(tenant, [t for t in others if t is not tenant and gpus & set(t.gpu_uuids)])

    def _inbox_of(self, pid: int, uid: int) -> Inbox | None:
        job_id = self._job_of(pid)
        tenant = None if job_id is None else self._tenants.get(job_id)
        if not tenant or tenant.uid != uid:
            return None
        if tenant.job_id not in self._jobs:
            try:
                self._jobs[tenant.job_id] = _Job(tenant, self)
            except OSError as error:
                log.warning("job %d: %s", tenant.job_id, error)
                return None
            self._update(self._jobs[tenant.job_id], tenant)
        return self._jobs[tenant.job_id].inbox
