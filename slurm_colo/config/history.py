"""The [history] settings."""

from msgspec import Struct

from slurm_colo.model import Positive


class HistorySettings(Struct, frozen=True, forbid_unknown_fields=True):
    path: str = "/var/lib/slurm-colo/history.db"
    interval_s: Positive = 15.0
    min_run_s: Positive = 300.0
