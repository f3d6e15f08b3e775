"""The pool's own partition, made from the partitions that had its nodes."""

import math
import re
from collections.abc import Sequence

from slurm_colo.admin.setup.conffile import Pairs
from slurm_colo.slurm.records import SHARDS_PER_GPU

_NOT_FOR_SHARING = ("OverSubscribe", "Shared", "ExclusiveUser", "DefMemPerGPU", "DefCpuPerGPU")
_NO_LIMIT = {
    "MaxTime": "UNLIMITED",
    "MaxCPUsPerNode": "UNLIMITED",
    "MaxCPUsPerSocket": "UNLIMITED",
    "MaxMemPerCPU": "0",
    "MaxMemPerNode": "0",
}


def wider_limits(former: Sequence[Pairs]) -> dict[str, str]:
    """Those that the first must be given, so that a job that fitted any of them can run."""
    first, wider = former[0], {}
    for key, no_limit in _NO_LIMIT.items():
        widest = max((values[key] for values in former), key=_size)
        if _size(widest) > _size(first[key]):
            wider[key] = widest or no_limit
    return wider


def not_copied(line: Pairs) -> list[str]:
    """The defaults per GPU are left out too, but job_submit still applies those."""
    return [key for key in _NOT_FOR_SHARING if key in line and not key.endswith("PerGPU")]


def for_sharing(line: Pairs, former: Sequence[Pairs]) -> Pairs:
    """`line` is the first of `former` as it was written, without the values of DEFAULT lines."""
    first, changes = former[0], wider_limits(former)
    if "MaxTime" in changes:  # which is also the limit of a job that gives none
        changes["DefaultTime"] = first["DefaultTime"] or first["MaxTime"]
    if first["MinNodes"] not in ("", "0", "1"):  # most jobs that share have one node
        changes["MinNodes"] = "1"
    if first["OverSubscribe"].upper() == "EXCLUSIVE":
        changes["OverSubscribe"] = "NO"
    changes |= _shard_billing(first["TRESBillingWeights"])
    return line.changed(dict.fromkeys(_NOT_FOR_SHARING)).changed(changes)


def _size(limit: str) -> float:
    """A count, or a time in minutes: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return math.inf
    days, parts = match[1], match[2].split(":")
    units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
    size = sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return size + 24 * 60 * int(days or 0) or math.inf


def _shard_billing(weights: str) -> dict[str, str]:
    match = re.search(r"gres/gpu=(\d*\.?\d+)", weights, re.I)
    if not match or "gres/shard" in weights.lower():
        return {}
    return {"TRESBillingWeights": f"{weights},GRES/shard={float(match[1]) / SHARDS_PER_GPU:g}"}
