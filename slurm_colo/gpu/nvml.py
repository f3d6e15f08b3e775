"""GPU readings through NVML. A reading that the driver cannot give is None."""

import math
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from slurm_colo.model import ColoError

_MIB = 2**20
_VOLTA = 7
_MIG_S = 10.0


@dataclass(frozen=True)
class Device:
    index: int
    uuid: str
    model: str
    total_mib: int  # without what the driver keeps for itself
    links: tuple[int, ...] = ()  # the GPUs that it reaches over NVLink
    minor: int | None = None  # of /dev/nvidiaN
    unfit: str | None = None  # why it can never be shared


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


def _memory(handle: Any) -> Any:
    """The query's first version counts the driver's reserve as used."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)


def _links(handle: Any, handles: dict[Device, Any]) -> tuple[int, ...]:
    query, nvlink = pynvml.nvmlDeviceGetP2PStatus, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    return tuple(
        device.index
        for device, peer in handles.items()
        if peer is not handle and ask(query, handle, peer, nvlink) == pynvml.NVML_P2P_STATUS_OK
    )


def _describe(index: int, handle: Any) -> Device:
    uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    major, _ = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or (_VOLTA, 0)
    unfit = None
    if major < _VOLTA:
        unfit = f"{model} is older than Volta, so MPS can neither limit nor safely end its jobs"
    try:
        memory = _memory(handle)
        total_mib = (memory.total - memory.reserved) // _MIB
    except pynvml.NVMLError_NotSupported:
        total_mib, unfit = 0, f"{model} is an integrated GPU, with no memory of its own to divide"
    minor = ask(pynvml.nvmlDeviceGetMinorNumber, handle)
    return Device(index, uuid, model, total_mib, minor=minor, unfit=unfit)


class Nvml:
    def __init__(self) -> None:
        self.devices: list[Device] = []  # all that were ever found, by index
        self.driver: str | None = None  # its version, when NVML was last opened
        self._handles: dict[str, Any] = {}
        self._seen_us: dict[str, int] = {}
        self._mig_modes: dict[str, tuple[bool, float]] = {}  # and when each was asked for
        self._is_open = False
        self.open()

    def open(self) -> None:
        """Unless it is open. Only the first time is a failure raised; later, readings tell it."""
        if self._is_open:
            return
        try:
            pynvml.nvmlInit()
            self._is_open = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if self.devices:
                return
            raise ColoError(
                f"NVML cannot start ({error}); check the NVIDIA driver with nvidia-smi"
            ) from error
        self.driver = ask(pynvml.nvmlSystemGetDriverVersion)
        found = {}
        for index in range(count):  # one lost GPU must not hide the others
            handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle and (device := ask(_describe, index, handle)):
                found[device], self._handles[device.uuid] = handle, handle
        lost = [device for device in self.devices if device.uuid not in self._handles]
        linked = [replace(device, links=_links(handle, found)) for device, handle in found.items()]
        self.devices = sorted(lost + linked, key=lambda device: device.index)

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._handles, self._mig_modes = False, {}, {}
            ask(pynvml.nvmlShutdown)

    def read(self, device: Device, pids: Set[int] | None = None) -> Reading:
        """Given `pids`, only their utilization is asked for, since that is the dearest query."""
        try:
            handle = self._handles.get(device.uuid) or pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
            memory_mib = _memory(handle).used // _MIB
        except pynvml.NVMLError as error:
            return Reading(None, None, {}, {}, device.unfit or f"NVML cannot read it ({error})")
        self._handles[device.uuid] = handle
        rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        direct = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        clients = ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
        outside_mps = {process.pid for process in direct} - {client.pid for client in clients}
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
            problem="MIG is on, so it cannot be measured or shared" if self._mig(device) else None,
        )

    def _mig(self, device: Device) -> bool:
        """The mode cannot change under a program that has NVML open, so it is seldom asked for."""
        on, asked_s = self._mig_modes.get(device.uuid, (False, -math.inf))
        if time.monotonic() > asked_s + _MIG_S:
            mode = ask(pynvml.nvmlDeviceGetMigMode, self._handles[device.uuid])
            on = bool(mode and mode[0])
            self._mig_modes[device.uuid] = on, time.monotonic()
        return on

    def _process_util(self, device: Device, pids: set[int]) -> dict[int, float]:
        """Samples can be seconds apart, so a process without one is unknown, not idle."""
        since_us = self._seen_us.get(device.uuid, 0)
        query = pynvml.nvmlDeviceGetProcessUtilization
        samples = (pids and ask(query, self._handles[device.uuid], since_us)) or []
        self._seen_us[device.uuid] = max((s.timeStamp for s in samples), default=since_us)
        return {sample.pid: min(100.0, sample.smUtil) for sample in samples if sample.pid in pids}
