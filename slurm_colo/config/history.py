"""The [history] settings."""

from typing import Annotated

from msgspec import Meta, Struct

from slurm_colo.model import Positive


class HistorySettings(Struct, frozen=True, forbid_unknown_fields=True):
    path: str = "/var/lib/slurm-colo/history.db"
    interval_s: Positive = 15.0
    min_run_s: Positive = 300.0
    keep_days: Positive = 90.0
    max_runs_per_user: Annotated[int, Meta(ge=1)] = 20_000
