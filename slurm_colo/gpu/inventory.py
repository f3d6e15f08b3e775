"""What does not change about a node's GPUs, as gres.conf needs it."""

import os
from pathlib import Path
from typing import Annotated, Any

import pynvml
from msgspec import Meta, Struct

from slurm_colo.gpu.nvml import Nvml, ask
from slurm_colo.model import ColoError

_Count = Annotated[int, Meta(ge=0)]
_CPUS = Path("/sys/devices/system/cpu")
_WORD_BITS = 64


class Gpu(Struct, frozen=True):
    model: str
    total_mib: Annotated[int, Meta(gt=0)]
    minor: _Count  # of /dev/nvidiaN
    sockets: tuple[_Count, ...] = ()  # those that it is near to, if known
    links: tuple[_Count, ...] = ()  # how many NVLinks lead to each GPU of the node, if any do
    mig: bool = False
    exclusive: bool = False  # its compute mode is not DEFAULT
    unfit: str | None = None  # why it can never be shared


class Inventory(Struct, frozen=True):
    node: str
    gpus: Annotated[tuple[Gpu, ...], Meta(min_length=1)]  # by NVML index
    sockets: _Count = 0


def scan(node: str) -> Inventory:
    devices = Nvml().devices
    if not devices or len(devices) != pynvml.nvmlDeviceGetCount():
        raise ColoError("NVML sees no GPU, or cannot read one; check them with nvidia-smi")
    handles = [pynvml.nvmlDeviceGetHandleByIndex(device.index) for device in devices]
    buses = [_bus(ask(pynvml.nvmlDeviceGetPciInfo, handle)) for handle in handles]
    socket_of = _cpu_sockets()
    gpus = []
    for device, handle in zip(devices, handles, strict=True):
        if not device.total_mib:
            raise ColoError(f"{device.unfit}; leave this node out")
        if device.minor is None:
            raise ColoError(f"GPU {device.index} has no /dev/nvidiaN; check it with nvidia-smi -q")
        mig = ask(pynvml.nvmlDeviceGetMigMode, handle)
        gpus.append(
            Gpu(
                device.model,
                device.total_mib,
                device.minor,
                _near_sockets(handle, socket_of),
                _links(handle, buses),
                mig=bool(mig and mig[0]),
                exclusive=bool(ask(pynvml.nvmlDeviceGetComputeMode, handle)),
                unfit=device.unfit,
            )
        )
    return Inventory(node, tuple(gpus), len(set(socket_of.values())))


def _bus(pci: Any) -> tuple[int, int, int] | None:
    return (pci.domain, pci.bus, pci.device) if pci else None


def _links(handle: Any, buses: list[tuple[int, int, int] | None]) -> tuple[int, ...]:
    peers = [
        _bus(ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        if ask(pynvml.nvmlDeviceGetNvLinkState, handle, link)
    ]
    counts = tuple(peers.count(bus) if bus else 0 for bus in buses)
    return counts if any(counts) else ()


def _cpu_sockets() -> dict[int, int]:
    """Each CPU's socket, counted from 0 as Slurm counts them."""
    packages = {
        int(path.parents[1].name.removeprefix("cpu")): int(path.read_text())
        for path in _CPUS.glob("cpu[0-9]*/topology/physical_package_id")
    }
    order = sorted(set(packages.values()))
    return {cpu: order.index(package) for cpu, package in packages.items()}


def _near_sockets(handle: Any, socket_of: dict[int, int]) -> tuple[int, ...]:
    words = (os.cpu_count() or 1) // _WORD_BITS + 1
    masks = ask(pynvml.nvmlDeviceGetCpuAffinity, handle, words) or []
    near = sum(mask << (_WORD_BITS * word) for word, mask in enumerate(masks))
    return tuple(sorted({socket for cpu, socket in socket_of.items() if near >> cpu & 1}))
