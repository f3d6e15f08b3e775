"""Setting aside the host's memory for swapping, which no job's cgroup is charged for."""

import math

from slurm_colo.model import ColoError, format_size
from slurm_colo.slurm.conf import Pairs

_SHARE = 4  # a node should keep three quarters of its memory for jobs


def proposed_gib(node: Pairs, gpus: int, gpu_mib: int) -> int:
    """For each GPU. As much as the GPU has lets one whole job wait while another runs."""
    spare_mib = (node.number("RealMemory") - node.number("MemSpecLimit")) / _SHARE / gpus
    return min(math.ceil(gpu_mib / 1024), int(spare_mib / 1024))


def set_aside(name: str, node: Pairs, mib: int) -> dict[str, str]:
    """The change to a node's line. What the site has set aside already stays so."""
    if not mib:
        return {}
    total_mib, aside_mib = node.number("RealMemory"), node.number("MemSpecLimit") + mib
    if not total_mib:
        raise ColoError(f"{name} has no RealMemory in slurm.conf; set that before it may swap")
    if aside_mib >= total_mib:
        raise ColoError(
            f"{name} has {format_size(total_mib)} of memory, and cannot set {format_size(mib)} "
            "aside for swapping; give a smaller --swap"
        )
    return {"MemSpecLimit": str(aside_mib)}
