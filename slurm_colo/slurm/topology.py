"""The network's shape, read from `scontrol show topology`."""

import re
from typing import NamedTuple

from slurm_colo.slurm.constraint import hosts


class Switch(NamedTuple):
    """Or a block. Slurm starts a job only on nodes that all lie below one."""

    level: int  # 0 for those that the nodes are wired to
    nodes: frozenset[str]


def read_switches(text: str) -> list[Switch]:
    """Aggregated blocks are left out, since a job that is larger than a block does not share."""
    found = re.findall(r"(?m)^(?:SwitchName=\S+ Level=(\d+)|BlockName=).* Nodes=(\S+)", text)
    return [Switch(int(level or 0), hosts(nodes)) for level, nodes in found]
