"""What an eviction's cause means for the job."""

import math

from msgspec.structs import replace

from slurm_colo.model import Cause
from slurm_colo.slurm.request import Binding, EarlyWarning, Request

_NEIGHBOUR_SUFFERS_S, _LEASE_ENDS_S = 60, 600
_SLACK_S = 30


def lead_s(warning: EarlyWarning, cause: Cause | None) -> float:
    """How long the job has to save its work."""
    return min(warning.lead_s, _LEASE_ENDS_S if cause is Cause.LEASE else _NEIGHBOUR_SUFFERS_S)


def is_warned(request: Request, time_limit_min: int | None, ran_s: float) -> bool:
    """submitit takes a signal near the time limit for a time-out, and may then fail the job."""
    limit_s = 60 * (time_limit_min or math.inf)
    late = request.submitit and ran_s + _SLACK_S >= min(0.8 * limit_s, limit_s - 600)
    return request.warning is not None and not late


def after_requeue(binding: Binding, cause: Cause, why: str, kept_s: float) -> Binding:
    """`kept_s`: how much of this run the job resumes from. Only a lease's end is no setback."""
    recalled = cause is Cause.LEASE
    return replace(
        binding,
        why=why,
        setbacks=binding.setbacks + (not recalled),
        recalls=binding.recalls + recalled,
        ran_s=binding.ran_s + int(kept_s),
    )
