"""Who was on a job's GPUs while it ran, and what that cost it. `colo report` tells it."""

from collections.abc import Sequence

from msgspec import Struct

from slurm_colo.model import MOST_NEIGHBOURS


class SharingCost(Struct):
    """Saved in the job's record. The fields are as in `Sharing`."""

    neighbours: list[str] = []
    served: bool = False  # whether a neighbour had an SLO
    shared_s: float = 0.0
    others_gpu_s: float = 0.0  # its neighbours' part of its GPUs' time
    slowed_s: float = 0.0

    def add(self, tenants: Sequence[int], passed_s: float) -> None:
        """`tenants`: how many jobs each of its GPUs has, with this one."""
        self.shared_s += passed_s * (max(tenants) > 1)
        self.others_gpu_s += passed_s * sum(1 - 1 / count for count in tenants)

    def meet(self, job_id: str) -> None:
        if job_id not in self.neighbours and len(self.neighbours) < MOST_NEIGHBOURS:
            self.neighbours.append(job_id)
