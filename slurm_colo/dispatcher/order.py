"""The order in which waiting jobs get their turn."""

from collections.abc import Sequence

from slurm_colo.config import Settings
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request

Ready = tuple[Job, Request]


class Order:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster

    def sort(self, ready: Sequence[Ready], tenants: Sequence[Job], now_s: float) -> list[Ready]:
        return sorted(ready, key=lambda entry: (-entry[0].priority, entry[0].array_id))
