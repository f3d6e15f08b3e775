"""How the site has set up Slurm, as far as it matters to a running job."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from slurm_colo.slurm.cluster import hides_jobs


class Site(Struct, frozen=True):
    fences_gpus: bool = False  # a job cannot open the GPUs that it was not given
    kills_orphans: bool = True  # a step's end kills even the processes whose parents have gone
    kill_wait_s: int = 30  # from SIGTERM to SIGKILL
    hides_jobs: bool = False  # from other users

    @classmethod
    def read(cls, config: Mapping[str, str]) -> Self:
        """`config` is as slurm.commands.read_config gives it."""
        return cls(
            config.get("constraindevices") == "yes" and "cgroup" in config.get("taskplugin", ""),
            "linuxproc" not in config.get("proctracktype", ""),
            int(config.get("killwait", "30").split()[0]),
            hides_jobs(config),
        )
