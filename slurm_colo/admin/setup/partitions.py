"""What setup adds to the site's partitions: prices for shared GPUs, and a partition of our own."""

import re
from collections.abc import Sequence

from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.records import BILLED

_GPU_WEIGHT = re.compile(r"gres/gpu(:[^=]+)?=(\d*\.?\d+)", re.I)


def own(name: str, hostlist: str, sites: Sequence[Pairs]) -> Pairs:
    """It lists the nodes that share, and takes the tickets that the site's partitions will not.

    Its tier is the lowest of theirs, so that it preempts nobody.
    """
    tier = min((int(each["PriorityTier"] or each["Priority"] or 1) for each in sites), default=1)
    return Pairs(
        f"PartitionName={name} Nodes={hostlist} Default=NO RootOnly=YES Hidden=YES "
        f"PriorityTier={tier} MaxTime=INFINITE AllowAccounts=ALL AllowQos=ALL"
    )


def is_open(line: Pairs) -> bool:
    """Earlier releases moved every shared job to our partition, and scripts may still name it."""
    return line["RootOnly"].upper() != "YES"


def priced(weights: Sequence[str], models: set[str], *, billed: bool) -> list[str]:
    """A partition's TRESBillingWeights, with a hundredth of each GPU weight for what shares.

    `models`: of its shared GPUs. `billed`: whether their nodes have the gres that is made for
    this. Shards stand in until they do, but cannot tell models apart or count what is borrowed.
    """
    found = filter(None, map(_GPU_WEIGHT.fullmatch, weights))
    of_gpus = {match[1] or "": float(match[2]) / 100 for match in found}
    others = [each for each in weights if not each.lower().startswith("gres/shard")]
    typed = {f":{model}": of_gpus.get(f":{model}", 0) for model in sorted(models)}
    if billed:
        ours = {"": of_gpus.get("", 0), **typed}
        added = [f"GRES/{BILLED}{kind}={_plain(each)}" for kind, each in ours.items() if each]
        return [*others, *added] if added else list(weights)
    least = of_gpus.get("", 0) + min(typed.values())
    return [*weights, f"GRES/shard={_plain(least)}"] if least and others == weights else [*weights]


def _plain(weight: float) -> str:
    return f"{weight:.10f}".rstrip("0").rstrip(".")
