"""A node's GPUs on the wall clock, and the requests that jobs, MPS servers and NVML send them."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.device import Client, OutOfMemoryError
from slurm_colo.sandbox.emulator.gpu import NAME, SAMPLE_S, Gpu

_FAULTED = "CUDA error 807: the MPS server is in FAULT; restart its daemon"
_SERVER_GONE = "CUDA error 806: the MPS server has gone; see its daemon's control.log"
_TERMINATED = "CUDA error 810: the MPS server terminated this client"


class Node:
    def __init__(self, name: str, gpus: int, socket_path: Path) -> None:
        self.socket_path = socket_path
        self.gpus = [Gpu(name, index) for index in range(gpus)]
        self.contexts: set[Session] = set()
        self.mps_states: dict[int, str] = {}  # by the server's pid
        self._loop = asyncio.get_running_loop()
        self._started_s = self._loop.time()
        self._timers: dict[Gpu, asyncio.TimerHandle] = {}
        self._loop.call_later(SAMPLE_S, self._sample)

    def catch_up(self, gpu: Gpu) -> None:
        """Bring the model to the present. Due before every change to it."""
        for done in gpu.device.advance(self._loop.time() - self._started_s):
            done.tag(self._started_s + done.time_s)

    def set_timer(self, gpu: Gpu) -> None:
        """Sleep until the next completion. Due after every change to the model."""
        if timer := self._timers.pop(gpu, None):
            timer.cancel()
        if (due_s := gpu.device.next_completion_s()) < math.inf:
            self._timers[gpu] = self._loop.call_at(self._started_s + due_s, self._wake, gpu)

    def fail_clients(self, server_pid: int, error: str, pid: int | None = None) -> None:
        for session in list(self.contexts):
            if session.server_pid == server_pid and pid in (None, session.pid):
                session.fail(error)

    def _wake(self, gpu: Gpu) -> None:
        self.catch_up(gpu)
        self.set_timer(gpu)

    def _sample(self) -> None:
        for gpu in self.gpus:
            self._wake(gpu)
            gpu.sample(time.time_ns() // 1000)
        self._loop.call_later(SAMPLE_S, self._sample)


class Session(asyncio.Protocol):
    """One connection. A context or an MPS server lasts as long as the one that made it."""

    def __init__(self, node: Node) -> None:
        self.server_pid: int | None = None  # the MPS server that its context belongs to
        self._node = node
        self._context: tuple[Gpu, Client] | None = None
        self._own_server_pid: int | None = None
        self._buffer = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.pid, _ = wire.peer(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        for line in lines:
            if self._transport.is_closing():
                return
            try:
                request = json.loads(line)
                getattr(self, f"_on_{request.pop('op')}")(**request)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                self.fail(f"the emulator can't use this request ({error!r}); restart the sandbox")

    def connection_lost(self, exc: Exception | None) -> None:
        node = self._node
        had_work = self._close_context()
        if had_work and self.server_pid and "fault-on-kill" in wire.faults(node.socket_path):
            node.mps_states[self.server_pid] = "FAULT"
            node.fail_clients(self.server_pid, _FAULTED)
        if self._own_server_pid:
            del node.mps_states[self._own_server_pid]
            node.fail_clients(self._own_server_pid, _SERVER_GONE)
            for gpu in node.gpus:
                gpu.mps_servers.discard(self._own_server_pid)

    def send(self, **message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.encode(message))

    def fail(self, error: str) -> None:
        self._close_context()
        self.send(error=error)
        self._transport.close()

    def _close_context(self) -> bool:
        """Returns whether work was still queued."""
        if self._context is None:
            return False
        (gpu, client), self._context = self._context, None
        self._node.catch_up(gpu)
        had_work = bool(client.queue)
        gpu.device.disconnect(client)
        del gpu.pids[client]
        self._node.contexts.remove(self)
        self._node.set_timer(gpu)
        return had_work

    def _opened(self) -> tuple[Gpu, Client]:
        if self._context is None:
            raise ValueError("no GPU is open")
        return self._context

    def _on_list(self) -> None:
        self.send(uuids=[gpu.uuid for gpu in self._node.gpus])

    def _on_grant(self, devices: str | None, ordinal: int = 0) -> None:
        try:
            self.send(**wire.without_mps(devices, [gpu.uuid for gpu in self._node.gpus], ordinal))
        except wire.EmulatorError as error:
            self.fail(str(error))

    def _on_open(
        self, uuid: str, server_pid: int | None, threads_pct: float, limit_mib: int | None
    ) -> None:
        if server_pid and (state := self._node.mps_states.get(server_pid)) != "ACTIVE":
            self.fail(_FAULTED if state else _SERVER_GONE)
            return
        self._close_context()
        (gpu,) = (gpu for gpu in self._node.gpus if gpu.uuid == uuid)
        client = gpu.device.connect(server_pid or self.pid, threads_pct, limit_mib)
        gpu.pids[client] = self.pid
        self._context, self.server_pid = (gpu, client), server_pid
        self._node.contexts.add(self)
        self.send()

    def _on_allocate(self, mib: int) -> None:
        gpu, client = self._opened()
        try:
            gpu.device.allocate(client, mib)
        except OutOfMemoryError as error:
            self.send(error=f"CUDA out of memory: {error}; allocate less, or ask for more")
        else:
            self.send()

    def _on_fault(self) -> None:
        """A kernel has used memory that is not mapped."""
        if self.server_pid:
            self._node.fail_clients(self.server_pid, _FAULTED)

    def _on_memory(self) -> None:
        device = self._opened()[0].device
        self.send(free_mib=device.memory_mib - device.used_mib, total_mib=device.memory_mib)

    def _on_kernel(self, work_ns: int, width_pct: int) -> None:
        """From libcuda.c, whose program's locale may write fractions with a comma."""
        self._on_launch(work_ns / 1e9, width_pct / 100)

    def _on_launch(self, work_s: float, width: float) -> None:
        """The reply comes when the work is done."""
        gpu, client = self._opened()
        self._node.catch_up(gpu)
        gpu.device.launch(client, work_s, width, lambda at_s: self.send(ended_ns=int(at_s * 1e9)))
        self._node.set_timer(gpu)

    def _on_start_server(self, pid: int, uuids: list[str]) -> None:
        self._own_server_pid = pid
        self._node.mps_states[pid] = "ACTIVE"
        for gpu in self._node.gpus:
            if gpu.uuid in uuids:
                gpu.mps_servers.add(pid)
        self.send()

    def _on_server_status(self, server_pid: int) -> None:
        self.send(status=self._node.mps_states[server_pid])

    def _on_terminate(self, server_pid: int, pid: int) -> None:
        self._node.fail_clients(server_pid, _TERMINATED, pid)
        self.send()

    def _on_nvml(self, query: str, index: int, since_us: int) -> None:
        """Answers nvml.c, in plain words and numbers."""
        gpu = self._node.gpus[index]
        faults = wire.faults(self._node.socket_path) if query in ("memory", "mig", "major") else []
        if f"lost-{index}" in faults:
            self.fail("the GPU has fallen off the bus")
            return
        if query == "memory" and f"integrated-{index}" in faults:
            self._transport.write(b"\n")
            return
        reserve_mib = 512 * ("reserve" in faults)
        answers: dict[str, Callable[[], Iterable[Iterable[object]]]] = {
            "count": lambda: [[len(self._node.gpus)]],
            "name": lambda: [[NAME]],
            "uuid": lambda: [[gpu.uuid]],
            "memory": lambda: [[gpu.device.memory_mib, gpu.device.used_mib, reserve_mib]],
            "major": lambda: [[6 if f"pascal-{index}" in faults else 8]],
            "utilization": lambda: [[gpu.utilization_pct()]],
            "mig": lambda: [[int(f"mig-{index}" in faults)]],
            "compute": gpu.compute_processes,
            "mps": gpu.mps_clients,
            "activity": lambda: gpu.process_utilization(since_us),
        }
        words = (str(word) for row in answers[query]() for word in row)
        self._transport.write(" ".join(words).encode() + b"\n")
