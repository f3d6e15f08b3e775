"""Which GPU Slurm means by a number.

Without AutoDetect it counts the device files in gres.conf, whose order need not be NVML's.
"""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs, read_statements
from slurm_colo.slurm.hostlist import expand

_CACHE = Path("/run/slurm/conf")  # of a configless node, once slurmd has started


def numbered(node: str, devices: tuple[Device, ...]) -> dict[int, Device]:
    """The GPUs that Slurm hands out, by its numbers."""
    slurm_conf = Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
    folder = slurm_conf.parent if slurm_conf.exists() else _CACHE
    return number(tuple(read_statements(folder / "gres.conf")), node, devices)


@lru_cache(1)
def number(lines: tuple[str, ...], node: str, devices: tuple[Device, ...]) -> dict[int, Device]:
    minors: list[int] = []
    detects = False
    for fields in map(Pairs, lines):
        with suppress(ColoError):  # slurmd would not start with such a line
            if "nodename" in fields and node not in expand(fields["nodename"]):
                continue
            if "autodetect" in fields:
                detects = fields["autodetect"].lower() != "off"
            if fields["name"].lower() == "gpu" and "file" in fields:
                minors += map(int, re.findall(r"nvidia(\d+)\b", " ".join(expand(fields["file"]))))
    by_minor = {device.minor: device for device in devices}
    if detects and minors:
        return dict(enumerate(device for device in devices if device.minor in minors))
    if not by_minor.keys() & minors:
        return {device.index: device for device in devices}
    return {number: by_minor[minor] for number, minor in enumerate(minors) if minor in by_minor}
