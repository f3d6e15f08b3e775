"""The [placement] settings."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from slurm_colo.model import Percent, Positive

PolicyName = Literal["exclusive", "peak", "first", "mean", "corrgpu", "cbp", "pp", "joint"]
POLICY_NAMES: tuple[PolicyName, ...] = get_args(PolicyName)


class PlacementSettings(Struct, frozen=True, forbid_unknown_fields=True):
    policy: PolicyName = "joint"
    alpha: Annotated[float, Meta(ge=-1, le=1)] = 0.0
    q_pct: Positive = 100.0
    mean_test: bool = True  # off: CorrGPU's Algorithm 1 as printed
    inference_load_pct: Percent | None = None  # None: as far as their SLOs are known to allow
    spread: bool = False  # jobs share only once no GPU is empty
