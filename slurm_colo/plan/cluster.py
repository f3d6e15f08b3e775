"""The cluster that a workload is replayed on, and what its policy is told."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from msgspec.structs import replace

from slurm_colo.config import (
    AccessSettings,
    ControlSettings,
    FairnessSettings,
    HistorySettings,
    PlacementSettings,
    WatcherSettings,
)
from slurm_colo.config.placement import POLICY_NAMES
from slurm_colo.model import ColoError, printable
from slurm_colo.plan import interference
from slurm_colo.plan.workload import Request, Workload

Memory = Literal["learned", "declared"]

SHARDS: str = "shards"  # Slurm's own, which only a plan can choose
POLICIES = ("exclusive", SHARDS, *POLICY_NAMES[1:])
MOST_GPUS = 10**6

_GOLDEN = (5**0.5 - 1) / 2
_SHARDS_MARGIN, _SHARDS_A_GPU = 1.25, 8  # what users of Slurm's own shards are taken to ask for


@dataclass(frozen=True, slots=True)
class Cluster:
    """The last two fields test our assumptions."""

    gpu_mem_mib: int
    gpus: int | None = None  # None: as many as it takes
    _: KW_ONLY
    node_gpus: int | None = None  # None: any GPUs may serve a job together
    memory: Memory = "declared"
    fairness: FairnessSettings = field(default_factory=FairnessSettings)
    control: ControlSettings = field(default_factory=ControlSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    access: AccessSettings = field(default_factory=AccessSettings)
    lend: bool = True
    requeue_pct: float = 0  # of the batch jobs, those that have agreed to be restarted
    preload: bool = False  # an owner's allocation waits while others are evicted
    swap_mib: int = 0  # the host's memory for each GPU; it needs `preload`
    swap_after_s: float = WatcherSettings().swap_after_s
    requeue_delay_s: float = 120  # Slurm waits for the job's credential to expire
    speed: interference.Speed = interference.proportional
    shift_seed: int | None = None  # show policies every earlier run rotated at random

    @property
    def learns_memory(self) -> bool:
        return self.memory == "learned"

    def check(self, workload: Workload) -> None:
        widest = max((job.request for job in workload.jobs), key=lambda request: request.gpus)
        usable = self.gpus
        if usable and self.node_gpus and widest.gpus > self.node_gpus:
            usable -= usable % self.node_gpus
        if usable is None and (peak := workload.peak_gpus_unshared()) > MOST_GPUS:
            raise ColoError(
                f"the workload asks for {peak:,} GPUs at once, and a plan holds at most "
                f"{MOST_GPUS:,}; set --gpus, or replay a part of it"
            )
        if usable is not None and widest.gpus > usable:
            raise ColoError(
                f"job {printable(widest.job_id)} needs {widest.gpus} GPUs and the cluster has "
                f"{usable}; raise --gpus"
            )

    def as_told(self, number: int, request: Request, settings: PlacementSettings) -> Request:
        """A workload gives each job's true peak as its --colo-mem."""
        memory_mib = request.options.mem_mib
        if settings.policy == SHARDS and memory_mib:
            shard_mib = self.gpu_mem_mib // _SHARDS_A_GPU
            count = min(math.ceil(_SHARDS_MARGIN * memory_mib / shard_mib), _SHARDS_A_GPU)
            memory_mib = max(count * shard_mib, memory_mib)
        elif self.learns_memory and not request.options.slo:  # a server must declare it
            memory_mib = None
        # The golden ratio spreads those that agree evenly over any stretch of jobs.
        agrees = 100 * (number * _GOLDEN % 1) < self.requeue_pct and settings.policy != SHARDS
        return Request(
            *(request.job_id, request.program, request.submit_s, request.gpus),
            replace(request.options, mem_mib=memory_mib),
            *(request.user, request.interactive, request.time_limit_min),
            restartable=not request.interactive and (agrees or bool(request.options.lease_s)),
        )
