"""The GPUs whose tenants Slurm no longer counts.

When slurmctld 22.05 restarts, it forgets the shards that running jobs hold, and would give them out
again. The releases before 24.11 are untried, and treated alike.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from slurm_colo.model import ColoError
from slurm_colo.slurm import tickets
from slurm_colo.slurm.cluster import run
from slurm_colo.slurm.records import Job

_REMEMBERS = (24, 11)


def forgotten_gpus(jobs: Iterable[Job]) -> set[tuple[str, int]]:
    if tickets.controller_release() >= _REMEMBERS:
        return set()
    restart = re.search(r"^BOOT_TIME\s*= (\d+)", run("scontrol", "show", "config"), re.M)
    found = set()
    for job in (job for job in jobs if job.holds_nodes):
        with suppress(ColoError):  # it has just ended
            record = run("scontrol", "--details", "show", "job", job.job_id)
            started_s = min(map(int, re.findall(r" StartTime=(\d+)", record)), default=0)
            if restart and started_s > int(restart[1]):
                continue
            for node, gres in re.findall(r" Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record):
                found |= {(node, int(gpu)) for gpu in re.findall(r"shard:g(\d+):[1-9]", gres)}
    return found
