"""Slurm's reservations, as far as they close whole nodes to other jobs."""

import re
from typing import NamedTuple

from slurm_colo.slurm.constraint import hosts


class Reservation(NamedTuple):
    name: str
    start_s: int
    end_s: int
    nodes: frozenset[str]
    flexible: bool = False  # its jobs may run on other nodes too
    # Other jobs may get in: it holds only some cores, or draws its users' jobs to itself.
    porous: bool = False


def read_reservations(text: str) -> list[Reservation]:
    """From `scontrol --oneliner show reservation`, with times in seconds."""
    found = []
    for name, start, end, nodes, rest in re.findall(
        r"^ReservationName=(.*?) StartTime=(\d+) EndTime=(\d+) .*?Nodes=(\S*)(.*)$", text, re.M
    ):
        flags = set(re.findall(r" Flags=(\S*)|$", rest)[0].split(","))
        members = hosts(nodes.replace("(null)", ""))
        flexible = not members or bool(flags & {"FLEX", "ANY_NODES"})
        porous = "MAGNETIC" in flags or " CoreIDs=" in rest
        found.append(Reservation(name, int(start), int(end), members, flexible, porous))
    return found
