"""What CUDA_VISIBLE_DEVICES calls a job's GPUs.

A client counts its MPS daemon's GPUs from 0, but a process that finds no daemon counts those that
it can open. A number must mean the same GPU both ways, since MPS can be lost without a word.
"""

from collections.abc import Sequence
from enum import StrEnum

from slurm_colo.gpu.nvml import Device


class Naming(StrEnum):
    UUIDS = "uuids"
    # Under ConstrainDevices a job can open only its own GPUs, so they count from 0 both ways.
    FENCED = "fenced"
    # Without it, the job gets the node's numbers, and its daemon serves all GPUs up to its last.
    NODE = "node"
    # That daemon would open ordinary jobs' GPUs on a mixed node. There it serves only the job's,
    # and the watcher ends a process that the same number leads elsewhere once MPS is lost.
    GUARDED = "guarded"

    @classmethod
    def choose(cls, device_names: str, *, fenced: bool, mixed: bool) -> "Naming":
        if device_names == "uuids":
            return cls.UUIDS
        return cls.FENCED if fenced else cls.GUARDED if mixed else cls.NODE

    def served(self, gpus: Sequence[Device], node_gpus: Sequence[Device]) -> list[Device]:
        """The GPUs of the job's MPS daemon, in the order in which its clients count them."""
        if self is Naming.NODE:
            return list(node_gpus[: max(map(node_gpus.index, gpus)) + 1])
        return list(gpus)

    def names(self, gpus: Sequence[Device], served: Sequence[Device] | None) -> list[str]:
        """`served` is None for a job without MPS. No names: Slurm's own are right."""
        if self is Naming.UUIDS:
            return [gpu.uuid for gpu in gpus]
        if served is not None:
            return [str(served.index(gpu)) for gpu in gpus]
        return [] if self is Naming.FENCED else [str(gpu.index) for gpu in gpus]
