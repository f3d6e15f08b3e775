"""Which GPU to test: one that the caller may use, and that nobody is using."""

from slurm_colo.gpu.nvml import Device, Nvml
from slurm_colo.model import ColoError, format_size, printable

# Other containers' processes are hidden, so load and memory count too. The driver keeps some.
_IDLE_UTIL_PCT, _IDLE_MIB = 10, 2048


def refuse_emulated(model: str) -> None:
    if "emulated" in model:
        raise ColoError("this GPU is emulated, which proves nothing; run it on a real GPU")


def _named(devices: list[Device], names: str) -> list[Device]:
    wanted = [name.strip() for name in names.split(",")]
    return [
        device
        for name in wanted
        for device in devices
        if name == str(device.index) or (name.startswith("GPU-") and device.uuid.startswith(name))
    ]


def _objection(nvml: Nvml, device: Device) -> str | None:
    reading = nvml.read(device)
    if reading.problem:
        return reading.problem
    if reading.process_mib:
        return f"in use by pid {', '.join(map(str, sorted(reading.process_mib)))}"
    if (reading.util_pct or 0) > _IDLE_UTIL_PCT:
        return f"{reading.util_pct:.0f}% busy"
    if reading.memory_mib and reading.memory_mib > _IDLE_MIB:
        return f"{format_size(reading.memory_mib)} in use"
    return None


def choose(nvml: Nvml, names: str | None, *, besides: Device | None = None) -> Device:
    """The first idle GPU among `names`, a list of indexes or UUIDs; None stands for all."""
    if not nvml.devices:
        raise ColoError("NVML finds no GPU; run it on a GPU node, or under `srun --gpus=1`")
    devices = nvml.devices if names is None else _named(nvml.devices, names)
    if not devices:
        raise ColoError(
            f"'{printable(names or '')}' names no GPU; give --gpu an index or a UUID from "
            "`nvidia-smi -L`"
        )
    objections = []
    for device in (each for each in devices if each != besides):
        if not (objection := _objection(nvml, device)):
            return device
        objections.append(f"GPU {device.index}: {objection}")
    raise ColoError(
        f"no idle GPU to test ({'; '.join(objections)}); the test would slow down other work, so "
        "reserve one, as with `srun --gpus=1 colo selftest`"
    )
