"""The GPUs whose tenants Slurm no longer counts.

When slurmctld 22.05 restarts, it forgets the shards that running jobs hold, and would give them out
again. The releases before 24.11 are untried, and treated alike.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from slurm_colo.model import ColoError
from slurm_colo.slurm.commands import read_config, run
from slurm_colo.slurm.records import Gpu, Job
from slurm_colo.slurm.release import COUNTS_SHARDS, controller_release


def forgotten_gpus(jobs: Iterable[Job]) -> set[Gpu]:
    config = read_config()
    if controller_release(config) >= COUNTS_SHARDS:
        return set()
    restart = config.get("boot_time", "")
    found = set()
    for job in (job for job in jobs if job.holds_nodes):
        with suppress(ColoError):  # it has just ended
            record = run("scontrol", "--details", "show", "job", job.job_id)
            started_s = min(map(int, re.findall(r" StartTime=(\d+)", record)), default=0)
            if restart.isdecimal() and started_s > int(restart):
                continue
            for node, gres in re.findall(r" Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record):
                found |= {(node, int(gpu)) for gpu in re.findall(r"shard:g(\d+):[1-9]", gres)}
    return found
