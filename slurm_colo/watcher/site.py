"""How the site has set up Slurm, as far as it matters to a running job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Site:
    fences_gpus: bool  # a job cannot open the GPUs that it was not given
    kills_orphans: bool  # a step's end kills even the processes whose parents have gone
    kill_wait_s: int  # from SIGTERM to SIGKILL

    @classmethod
    def read(cls, config: Mapping[str, str]) -> Self:
        """`config` is as slurm.commands.read_config gives it."""
        return cls(
            fences_gpus=config.get("constraindevices") == "yes"
            and "cgroup" in config.get("taskplugin", ""),
            kills_orphans="linuxproc" not in config.get("proctracktype", ""),
            kill_wait_s=int(config.get("killwait", "30").split()[0]),
        )
