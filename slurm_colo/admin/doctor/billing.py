"""Whether shared jobs are accounted and billed."""

from collections.abc import Iterator

from slurm_colo.admin.doctor.cluster import RESTART
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.doctor.finding import Finding, ok, warning
from slurm_colo.slurm.hostlist import compress
from slurm_colo.slurm.records import BILLED


def billing(facts: Facts) -> Iterator[Finding]:
    shared, faults = facts.members(facts.pool()), []
    if "slurmdbd" not in facts.config().get("accountingstoragetype", ""):
        yield ok("this site keeps no accounts")
    elif not facts.lists("accountingstoragetres", f"gres/{BILLED}"):
        message = "shared jobs are billed by shards, which miss borrowed memory and GPU models"
        pool = compress(shared)
        yield warning(message, f"drain {pool}, and run `colo setup --pool {pool} --apply`")
    else:
        for name, partition in facts.partitions().items():
            weights = partition["TRESBillingWeights"].lower()
            unpriced = "gres/gpu=" in weights.replace("gres/gpu=0,", "") and BILLED not in weights
            if unpriced and not set(facts.members(partition)).isdisjoint(shared):
                faults.append(warning(f"partition {name} bills GPUs, but not shared ones", RESTART))
        yield from faults or [ok(f"shared jobs are accounted as gres/{BILLED}")]
