"""One GPU as a discrete-event model. It has no clock: the caller moves time.

    gpu = Device()
    trainer = gpu.connect(server=1000, threads_pct=50)  # equal `server`: one MPS server
    model = gpu.connect(server=1000)
    gpu.launch(trainer, 0.100, TRAINING_WIDTH)          # queued at gpu.now_s; never blocks
    gpu.launch(model, 0.040, INFERENCE_WIDTH, tag="request 1")
    for done in gpu.advance(min(my_next_event_s, gpu.next_completion_s())):
        ...                                             # done.client, done.tag, done.time_s

Advance to an instant before launching at it. To pause a client, stop launching: what it has queued
runs on. `client.queued_s` and `client.done_s` measure its queue and its progress. The cost is per
launch and per completion, not per second, so launch long runs of kernels where you can.

The physics. A launch is a run of kernels that takes `work_s` alone on the whole GPU. For the share
`width` of that time its kernels fill every SM, and they stretch in proportion when they get fewer.
The rest are narrow kernels, which a thread cap doesn't touch. Clients of one MPS server run at
once: they split the SMs that both may use, narrow kernels wait for the others' blocks, which can't
be preempted, and all share the memory system. Servers, and contexts without MPS, take equal turns.
Kernels and turns are far shorter than a launch, so both are averaged into a speed, which is
constant between events. A launch may also be one kernel. It then says how long its blocks run,
and the others' narrow kernels wait in proportion.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

MEMORY_MIB = 80 * 1024
TRAINING_WIDTH = 0.75
INFERENCE_WIDTH = 0.4

_ROUNDING_S = 1e-9


class Physics(NamedTuple):
    """The model's constants."""

    block_wait: float = 1.0  # stretch of narrow kernels when others hold all the SMs they may use
    bandwidth: float = 0.15  # stretch of all kernels when others keep a whole GPU's SMs busy
    switching: float = 0.05  # share of time lost to context switches while taking turns
    usual_block_s: float = 30e-6  # blocks of this length cause `block_wait`


PHYSICS = Physics()


class OutOfMemoryError(Exception):
    """An allocation exceeds the client's limit or the free memory."""


@dataclass(slots=True)
class _Launch:
    left_s: float
    width: float
    tag: Any
    block_s: float


@dataclass(eq=False, slots=True)
class Client:
    """A process's context on the GPU. Read it freely; change it only through its Device."""

    server: Hashable
    threads_pct: float
    limit_mib: int | None
    memory_mib: int = 0
    done_s: float = 0.0  # work finished, in seconds alone on the whole GPU
    queue: deque[_Launch] = field(default_factory=deque)

    @property
    def queued_s(self) -> float:
        """Work launched and not finished, in seconds alone on the whole GPU."""
        return sum(launch.left_s for launch in self.queue)


class Run(NamedTuple):
    """Kernels in a row, averaged by their time."""

    work_s: float
    width: float
    block_s: float


class Completion(NamedTuple):
    client: Client
    tag: Any
    time_s: float


class Device:
    """One GPU. See the module's docstring."""

    def __init__(self, memory_mib: int = MEMORY_MIB, physics: Physics = PHYSICS) -> None:
        self.memory_mib = memory_mib
        self.clients: list[Client] = []
        self.now_s = 0.0
        self.busy_s = 0.0  # time in which any kernel ran, which is what NVML calls utilization
        self.server_busy_s: dict[Hashable, float] = {}  # its split between Client.server values
        self._physics = physics
        self._servers: dict[Hashable, list[Client]] = {}  # those with work
        self._running: list[tuple[Client, float]] = []  # with their speeds

    @property
    def used_mib(self) -> int:
        return sum(client.memory_mib for client in self.clients)

    def connect(
        self, server: Hashable, threads_pct: float = 100, limit_mib: int | None = None
    ) -> Client:
        """Start a client of an MPS server. None is a context without MPS, which no limit binds."""
        if not 0 < threads_pct <= 100:
            raise ValueError(f"threads_pct={threads_pct} is not in (0, 100]")
        if server is None:
            server, threads_pct, limit_mib = object(), 100, None
        self.clients.append(Client(server, threads_pct, limit_mib))
        self.server_busy_s.setdefault(server, 0.0)
        return self.clients[-1]

    def disconnect(self, client: Client) -> None:
        """End a client: its memory is freed and its queued work dropped."""
        self.clients.remove(client)
        client.queue.clear()
        if all(other.server != client.server for other in self.clients):
            del self.server_busy_s[client.server]
        self._reschedule()

    def allocate(self, client: Client, mib: int) -> None:
        room_mib = self.memory_mib - self.used_mib
        if client.limit_mib is not None:
            room_mib = min(room_mib, client.limit_mib - client.memory_mib)
        if mib > room_mib:
            raise OutOfMemoryError(f"tried to allocate {mib} MiB with {room_mib} MiB available")
        client.memory_mib += mib

    def launch(
        self,
        client: Client,
        work_s: float,
        width: float,
        tag: Any = None,
        block_s: float | None = None,
    ) -> None:
        """Queue work behind the client's earlier launches. `tag` comes back in its Completion."""
        if not (0 <= work_s < math.inf and 0 <= width <= 1):
            raise ValueError(f"no launch has work_s={work_s} and width={width}")
        client.queue.append(_Launch(work_s, width, tag, block_s or self._physics.usual_block_s))
        if len(client.queue) == 1:
            self._reschedule()

    def next_completion_s(self) -> float:
        """When the next launch ends if nothing changes before then; infinity when idle."""
        wait_s = math.inf
        for client, speed in self._running:
            wait_s = min(wait_s, client.queue[0].left_s / speed)
        return self.now_s + wait_s

    def advance(self, to_s: float) -> list[Completion]:
        """Run until the finite time `to_s`, and return what ended on the way, in order."""
        completions: list[Completion] = []
        while (next_s := self.next_completion_s()) <= to_s:
            self._run(next_s)
            self._retire(completions)
        if to_s > self.now_s:
            self._run(to_s)
        return completions

    def _run(self, to_s: float) -> None:
        elapsed_s, self.now_s = to_s - self.now_s, to_s
        if not self._running:
            return
        self.busy_s += elapsed_s
        for server in self._servers:
            self.server_busy_s[server] += elapsed_s / len(self._servers)
        for client, speed in self._running:
            launch = client.queue[0]
            work_s = min(elapsed_s * speed, launch.left_s)
            launch.left_s -= work_s
            client.done_s += work_s

    def _retire(self, completions: list[Completion]) -> None:
        changed = False
        for client, speed in self._running:
            queue = client.queue
            # Compared as times, so that a remainder too small to move a late clock also ends.
            if self.now_s + queue[0].left_s / speed <= self.now_s + _ROUNDING_S:
                launch = queue.popleft()
                client.done_s += launch.left_s
                completions.append(Completion(client, launch.tag, self.now_s))
                alike = queue and (queue[0].width, queue[0].block_s) == (
                    launch.width,
                    launch.block_s,
                )
                changed = changed or not alike
        if changed:
            self._reschedule()

    def _reschedule(self) -> None:
        self._servers = {}
        for client in self.clients:
            if client.queue:
                self._servers.setdefault(client.server, []).append(client)
        turns = len(self._servers)
        turn = (1 - self._physics.switching) / turns if turns > 1 else 1.0
        self._running = []
        for clients in self._servers.values():
            loads = tuple(
                [(c.queue[0].width, c.threads_pct / 100, c.queue[0].block_s) for c in clients]
            )
            for client, speed in zip(clients, _speeds(loads, self._physics), strict=True):
                self._running.append((client, speed * turn))


@lru_cache(maxsize=4096)
def _speeds(loads: tuple[tuple[float, float, float], ...], physics: Physics) -> tuple[float, ...]:
    """Speeds, where 1 is alone and uncapped, of one server's clients: (width, cap, block_s)."""
    demands = [width / (1 - width + width / cap) for width, cap, _ in loads]  # mean share of SMs
    blocking = [
        demand * (block_s / physics.usual_block_s)
        for demand, (*_, block_s) in zip(demands, loads, strict=True)
    ]
    speeds = []
    for (width, cap, _), demand, own in zip(loads, demands, blocking, strict=True):
        rivals = sum(demands) - demand
        crowding = max(0.0, cap + rivals - 1)
        blocks = (sum(blocking) - own) / rivals if rivals > 0 else 1.0
        wide = width * (1 + crowding) / cap
        narrow = (1 - width) * (1 + physics.block_wait * blocks * crowding / cap)
        speeds.append(1 / ((wide + narrow) * (1 + physics.bandwidth * rivals)))
    # Averaging must not hand out more SMs than there are.
    used = sum(width * speed for (width, *_), speed in zip(loads, speeds, strict=True))
    return tuple(speed / max(1.0, used) for speed in speeds)
