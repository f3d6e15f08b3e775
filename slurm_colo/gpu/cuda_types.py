"""What `colo selftest` asks of CUDA."""

from typing import Protocol

from msgspec import Struct


class Attachment(Struct, frozen=True):
    """A GPU as one process sees it."""

    model: str
    uuid: str
    driver_cuda: str  # the newest CUDA that the driver supports
    sms: int  # under MPS, after the thread percentage
    mps: bool | None  # None: drivers before CUDA 12.3 don't say


class Gpu(Protocol):
    """A context. Failures raise ColoError."""

    def attachment(self) -> Attachment: ...

    def allocate(self, mib: int) -> bool:
        """Take memory for good. False if it is refused."""

    def create(self, mib: int) -> bool:
        """As `allocate`, by cuMemCreate, which PyTorch's expandable segments use."""

    def memory(self) -> tuple[int, int]:
        """The MiB that are free, and in all."""

    def start(self, rounds: int, kernels: int) -> None:
        """Queue kernels that fill the GPU, each for a time in proportion to `rounds`."""

    def finish(self) -> float:
        """Wait for them. Returns the seconds from their start to their end, by the GPU's clock."""

    def checkpoint(self, step: str, pid: int) -> None:
        """Do to another process what cuda-checkpoint does: Lock, Checkpoint, Restore or Unlock."""
