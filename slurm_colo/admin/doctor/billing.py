"""Whether the site's GPU limits and weights count shared jobs, and the commands that make them."""

import re
import shlex
from collections.abc import Iterator

from slurm_colo.admin.doctor.cluster import RESTART
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.doctor.finding import Finding, ok, warning
from slurm_colo.slurm.accounting import limits_shared_jobs
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.records import SHARDS_PER_GPU

_LIMITS = "GrpTRES", "GrpTRESMins", "GrpTRESRunMins", "MaxTRES", "MaxTRESMins"
_TABLES = {  # the columns that say whose limits a row holds, and those that hold them
    "qos": (("Name",), (*_LIMITS, "MaxTRESPU", "MaxTRESPA")),
    "assoc": (("Account", "User", "Partition", "Cluster"), _LIMITS),
}


def gpu_limits(facts: Facts) -> Iterator[Finding]:
    faults, weights = [], facts.pool()["TRESBillingWeights"].lower()
    if "gres/gpu" in weights and "gres/shard" not in weights:
        message = "TRESBillingWeights weighs GPUs, but not shards"
        faults.append(warning(message, "add GRES/shard to it, at a hundredth of a GPU"))
    if "slurmdbd" in facts.config().get("accountingstoragetype", ""):
        if not facts.lists("accountingstoragetres", "gres/shard"):
            faults.append(warning("shards are not accounted", RESTART))
        given = re.search(r"gres/gpu=(\d*\.?\d+)", weights)
        weight = (float(given[1]) if given else 0) or SHARDS_PER_GPU
        for table in _TABLES:
            faults += _without_twins(table, weight)
    yield from faults or [ok("no GPU limit or weight leaves shards out")]


def _without_twins(table: str, weight: float) -> Iterator[Finding]:
    """Slurm starts a whole-GPU job without counting its owner's shards, unless both are billed."""
    keys, kinds = _TABLES[table]
    own = ["WOPLimits"] if table == "assoc" else []  # a parent's twin is inherited too
    listing = run("sacctmgr", "-nP", "show", table, *own, f"format={','.join(keys + kinds)}")
    names, commands = set(), []
    for row in (line.split("|") for line in listing.splitlines()):
        for kind, limit in zip(kinds, row[len(keys) :], strict=False):
            if limits_shared_jobs(limit) and "billing=" not in limit:
                names.add(row[0])
                # billing cannot tell models apart, so a limit on one model has no twin.
                if most := re.search(r"gres/gpu=(\d+)", limit):
                    twin = f"{kind}=billing={int(int(most[1]) * weight)}"
                    words = "sacctmgr", "-i", "modify", *_owner(*row[: len(keys)]), "set", twin
                    commands.append(shlex.join(words))
    if names:
        whose = f"{'QOS' if table == 'qos' else 'account'} {', '.join(sorted(names)[:10])}"
        weights = f"CPU=0,GRES/gpu={weight:g},GRES/shard={weight / SHARDS_PER_GPU:g}"
        fix = f'with TRESBillingWeights="{weights}" on the GPU partitions, '
        fix += f"run `{'; '.join(commands)}`" if commands else "add a billing limit"
        message = f"whole GPUs taken after shared ones can pass the GPU limits of {whose}"
        yield warning(message, fix)


def _owner(name: str, user: str = "", partition: str = "", cluster: str | None = None) -> list[str]:
    if cluster is None:
        return ["qos", "where", f"name={name}"]
    if not user:
        return ["account", "where", f"name={name}", f"cluster={cluster}"]
    where = f"name={user}", f"account={name}", f"cluster={cluster}"
    return ["user", "where", *where, "partition=" + (partition or '""')]
