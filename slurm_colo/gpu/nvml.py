"""GPU readings through NVML. A reading that the driver cannot give is None."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from slurm_colo.model import ColoError

_MIB = 2**20


@dataclass(frozen=True)
class Device:
    index: int
    uuid: str
    model: str
    total_mib: int
    links: tuple[int, ...] = ()  # the GPUs that it reaches over NVLink


@dataclass(frozen=True)
class Reading:
    util_pct: float | None
    memory_mib: int | None
    process_mib: dict[int, int | None]  # by pid, MPS clients included
    process_util_pct: dict[int, float]  # only outside MPS: its clients count as the server
    problem: str | None = None


def ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


class Nvml:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise ColoError(
                f"NVML cannot start ({error}); check the NVIDIA driver with nvidia-smi"
            ) from error
        self.devices: list[Device] = []
        self._handles: dict[int, Any] = {}
        self._seen_us: dict[int, int] = {}
        for index in range(count):
            ask(self._open, index)  # one lost GPU must not hide the others
        self.devices = [replace(device, links=self._links(device)) for device in self.devices]

    def _links(self, device: Device) -> tuple[int, ...]:
        query, mine = pynvml.nvmlDeviceGetP2PStatus, self._handles[device.index]
        return tuple(
            index
            for index, peer in self._handles.items()
            if index != device.index
            and ask(query, mine, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            == pynvml.NVML_P2P_STATUS_OK
        )

    def _open(self, index: int) -> None:
        handle = self._handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        total_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total // _MIB
        self.devices.append(Device(index, uuid, model, total_mib))

    def read(self, device: Device, pids: Set[int] | None = None) -> Reading:
        """Given `pids`, only their utilization is asked for, since that is the dearest query."""
        handle = self._handles[device.index]
        try:
            memory_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).used // _MIB
        except pynvml.NVMLError as error:
            return Reading(None, None, {}, {}, f"NVML cannot read it ({error})")
        rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        direct = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        clients = ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
        outside_mps = {process.pid for process in direct} - {client.pid for client in clients}
        mig = ask(pynvml.nvmlDeviceGetMigMode, handle)
        return Reading(
            util_pct=None if rates is None else min(100.0, rates.gpu),
            memory_mib=memory_mib,
            process_mib={
                process.pid: process.usedGpuMemory and process.usedGpuMemory // _MIB
                for process in (*direct, *clients)
            },
            process_util_pct=self._process_util(
                device, outside_mps if pids is None else outside_mps & pids
            ),
            problem="MIG is on, so it cannot be measured or shared" if mig and mig[0] else None,
        )

    def _process_util(self, device: Device, pids: set[int]) -> dict[int, float]:
        """Samples can be seconds apart, so a process without one is unknown, not idle."""
        since_us = self._seen_us.get(device.index, 0)
        query = pynvml.nvmlDeviceGetProcessUtilization
        samples = (pids and ask(query, self._handles[device.index], since_us)) or []
        self._seen_us[device.index] = max((s.timeStamp for s in samples), default=since_us)
        return {sample.pid: min(100.0, sample.smUtil) for sample in samples if sample.pid in pids}
