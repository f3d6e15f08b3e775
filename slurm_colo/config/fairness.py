"""The [fairness] settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class FairnessSettings(Struct, frozen=True, forbid_unknown_fields=True):
    order: Literal["priority", "finish-time-fair"] = "priority"
    f: Annotated[float, Meta(ge=0, le=1)] = 0.8  # the worst-off 1 - f of the users bid
    patience_s: Annotated[float, Meta(ge=0)] = 600.0  # then a waiting job has room kept for it
    restart_s: Annotated[float, Meta(ge=0)] = 120.0  # what a job with a lease loses by a restart
    lease_priority: Annotated[int, Meta(ge=0, le=2**31)] = 0  # added for a job with a short lease
    short_lease_s: Annotated[float, Meta(gt=0)] = 3600.0
