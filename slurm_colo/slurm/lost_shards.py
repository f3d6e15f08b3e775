"""Which running jobs Slurm no longer counts.

When slurmctld 22.05 restarts, it forgets the shards that running jobs hold, and would give them out
again. The releases before 24.11 are untried, and treated alike.
"""

from collections.abc import Mapping

from slurm_colo.slurm.release import COUNTS_SHARDS, controller_release


def forgotten_before_s(config: Mapping[str, str]) -> float:
    """Slurm has lost count of the jobs that started up to this time. 0 if it keeps count."""
    if controller_release(config) >= COUNTS_SHARDS:
        return 0
    restart = config.get("boot_time", "")
    return int(restart) if restart.isdecimal() else float("inf")
