"""Slurm's releases, and which of them can do what."""

import re
from collections.abc import Mapping

from slurm_colo.model import ColoError

Release = tuple[int, int]

OLDEST_SLURM: Release = (22, 5)  # the first with shards
# The first that we have seen keep count of typed shards, through a restart and as tenants leave.
COUNTS_SHARDS: Release = (24, 11)


def read_release(text: str) -> Release:
    """Of a version such as `slurm-wlm 22.05.8`, or pyslurm's `22.5.3`."""
    match = re.search(r"(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def release_name(release: Release) -> str:
    return f"{release[0]}.{release[1]:02}"


def controller_release(config: Mapping[str, str]) -> Release:
    return read_release(config.get("slurm_version", ""))


def require_mixed(release: Release) -> None:
    if release < COUNTS_SHARDS:
        raise ColoError(
            f"mixed nodes need Slurm 24.11 or later, and this is {release_name(release)}: "
            "older Slurm can hand a GPU that has tenants to a whole-GPU job; use a newer Slurm, "
            "or a pool of nodes that run only --colo jobs"
        )
