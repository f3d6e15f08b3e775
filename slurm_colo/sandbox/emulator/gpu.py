"""A node's GPU as the driver sees it: who is on it, and how busy it has lately been."""

import uuid
from collections import Counter, deque
from typing import NamedTuple

from slurm_colo.sandbox.emulator.device import Client, Device

NAME = "NVIDIA A100-SXM4-80GB (emulated)"
SAMPLE_S = 0.25
_KEPT_SAMPLES = 40
_UTILIZATION_SAMPLES = 2  # NVML's window is between 1/6 s and 1 s


def gpu_uuid(node: str, index: int) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}.slurm-colo')}"


class _Sample(NamedTuple):
    unix_us: int
    length_s: float
    busy_s: dict[int, float]  # by pid


class Gpu:
    """On its Device, a client's `server` is a pid: the MPS server's, or else the client's own."""

    def __init__(self, node: str, index: int) -> None:
        self.uuid = gpu_uuid(node, index)
        self.device = Device()
        self.pids: dict[Client, int] = {}
        self.mps_servers: set[int] = set()
        self._samples: deque[_Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._sampled_s = 0.0
        self._counted_s: dict[int, float] = {}

    def sample(self, unix_us: int) -> None:
        device = self.device
        totals_s = {pid: s for pid, s in device.server_busy_s.items() if isinstance(pid, int)}
        busy_s = {pid: s - self._counted_s.get(pid, 0) for pid, s in totals_s.items()}
        active_s = {pid: s for pid, s in busy_s.items() if s > 0}
        self._samples.append(_Sample(unix_us, device.now_s - self._sampled_s, active_s))
        self._sampled_s, self._counted_s = device.now_s, totals_s

    def utilization_pct(self) -> int:
        return round(sum(_shares_pct(list(self._samples)[-_UTILIZATION_SAMPLES:]).values()))

    def process_utilization(self, since_us: int) -> list[tuple[int, int, int]]:
        """(pid, time stamp, percent) of whatever ran since then. MPS hides its clients."""
        samples = [sample for sample in self._samples if sample.unix_us > since_us]
        return [(pid, samples[-1].unix_us, round(pct)) for pid, pct in _shares_pct(samples).items()]

    def compute_processes(self) -> list[tuple[int, int]]:
        """(pid, MiB) of the MPS servers, and of contexts without MPS."""
        return [(pid, 0) for pid in self.mps_servers] + self._memory(under_mps=False)

    def mps_clients(self) -> list[tuple[int, int]]:
        return self._memory(under_mps=True)

    def _memory(self, under_mps: bool) -> list[tuple[int, int]]:
        used_mib = Counter[int]()
        for client, pid in self.pids.items():
            if (client.server != pid) == under_mps:
                used_mib[pid] += client.memory_mib
        return list(used_mib.items())


def _shares_pct(samples: list[_Sample]) -> dict[int, float]:
    length_s = sum(sample.length_s for sample in samples)
    shares: dict[int, float] = {}
    for sample in samples:
        for pid, busy_s in sample.busy_s.items():
            shares[pid] = shares.get(pid, 0) + 100 * busy_s / length_s
    return shares
