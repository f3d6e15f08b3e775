"""A sandbox whose Slurm has had slurmdbd and MariaDB from before `colo setup` ran."""

import getpass
import uuid

import pytest

from slurm_colo.sandbox import debian
from slurm_colo.sandbox.accounting import AccountedSite
from slurm_colo.sandbox.lifecycle import temporary_sandbox

USER = getpass.getuser()

_SLURM_CONF = """\
AccountingStorageEnforce=limits,qos
AccountingStorageTRES=gres/gpu{typed}
PriorityWeightTRES=GRES/gpu=4000
"""


class _BilledSite(AccountedSite):
    def amend(self, ports):
        conf = self.root / "etc/slurm.conf"
        billed = 'PartitionName=gpu QOS=normal TRESBillingWeights="CPU=0,GRES/gpu=100"'
        conf.write_text(conf.read_text().replace("PartitionName=gpu", billed))
        typed = "" if self.mixed else ",gres/gpu:a100"  # which setup refuses for mixed nodes
        self.add_accounting(ports, _SLURM_CONF.format(typed=typed))


def accounted_sandbox(slurm, mixed=False):
    """One node of 8 GPUs, n1, and unless it is mixed the ordinary n2. A GPU is billed at 100."""
    if not debian.available():
        pytest.skip("needs Debian's packages of slurmdbd and MariaDB")
    return temporary_sandbox(1, 8, slurm=slurm, mixed=mixed, site=_BilledSite)


def make_lab(cluster, qos="", user="", parent=""):
    """Makes an account under a new parent, and a QOS, with these limits. Returns job options."""
    name = f"lab{uuid.uuid4().hex[:6]}"
    for command in (
        f"add qos {name} {qos}",
        f"add account over{name} {parent}",
        f"add account {name} parent=over{name}",
        f"add user {USER} account={name} qos={name} defaultqos={name} {user}",
    ):
        cluster.out("sacctmgr", "-i", *command.split())
    options = f"--account={name} --qos={name}"
    cluster.wait(
        lambda: not cluster.run("sbatch", "--test-only", "--wrap=:", *options.split()).returncode,
        "slurmctld to hear of the account",
    )
    return options
