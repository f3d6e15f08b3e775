"""The [control] settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from slurm_colo.model import Percent, Positive


class ControlSettings(Struct, frozen=True, forbid_unknown_fields=True):
    controller: Literal["auto", "gpucolo"] = "auto"
    max_pause_s: Annotated[float, Meta(ge=0.1, le=3600)] = 10.0
    min_share_pct: Percent = 5.0
    min_share_window_s: Annotated[float, Meta(ge=1, le=86400)] = 600.0
    max_credit_pct: Annotated[float, Meta(ge=0, le=10000)] = 100.0  # of the job's time limit
    evict_after_s: Positive = 120.0  # lost by a job, beyond the slowdown that it accepts
    scrape_s: Positive = 0.25
    stale_s: Positive = 10.0
    stale_share_pct: Percent = 25.0
