"""What an eviction's cause means for the job."""

from msgspec.structs import replace

from slurm_colo.model import Cause
from slurm_colo.slurm.request import Binding, EarlyWarning

_NEIGHBOUR_SUFFERS_S, _LEASE_ENDS_S = 60, 600


def lead_s(warning: EarlyWarning, cause: Cause | None) -> float:
    """How long the job has to save its work."""
    return min(warning.lead_s, _LEASE_ENDS_S if cause is Cause.LEASE else _NEIGHBOUR_SUFFERS_S)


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
