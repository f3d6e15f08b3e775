"""Twins on a site with two GPU models, a closed condo, a scavenger partition, limits and prices."""

import os
import random
import re

import pytest
from cluster.conftest import Cluster
from cluster.people import BOB, User

from slurm_colo.sandbox import debian
from slurm_colo.sandbox.accounting import AccountedSite
from slurm_colo.sandbox.lifecycle import temporary_sandbox

# n1 and n2 share. n3 has the GPUs of n1, and n4 those of n2, in the same partitions.
SITE = r"""
sed -i -E '/^NodeName=n[24] /s/a100/v100/g; /^PartitionName/d' slurm.conf
sed -i 'h; s/^/NodeName=n[1,3] /; p; g; s/^/NodeName=n[2,4] /; s/a100/v100/' gres.conf
cat >>slurm.conf <<END
AccountingStorageEnforce=limits,qos
AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:v100
EnforcePartLimits=ALL
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=DEFAULT TRESBillingWeights=CPU=0,GRES/gpu:a100=400,GRES/gpu:v100=200
PartitionName=old Nodes=n[2,4] Default=YES PriorityTier=5 PreemptMode=OFF MaxTime=60
PartitionName=condo Nodes=n[1,3] PriorityTier=9 PreemptMode=OFF AllowAccounts=lab
PartitionName=scavenge Nodes=n[1-4] PriorityTier=1 TRESBillingWeights=CPU=0,GRES/gpu=40
END
"""
# Mixed nodes cannot be accounted by model, so there each partition has its model's price.
UNTYPED = r"""
sed -i -E 's/,gres.gpu:[av]100//g; s/GRES.gpu:a100=400.*/GRES\/gpu=400/' slurm.conf
sed -i 's/^PartitionName=old.*/& TRESBillingWeights=CPU=0,GRES\/gpu=200/' slurm.conf
"""
SLURM = os.environ.get("COLO_TEST_SLURM")
MIXED = (SLURM or "") >= "24.11"
ACCOUNTS = (
    "add qos single MaxTRESPerJob=gres/gpu=1 Flags=DenyOnLimit",
    "add qos gpuonly MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit",
    "add account lab,guests",
    "add user daemon account=lab qos=normal,single,gpuonly defaultqos=normal",
    "add user bin account=guests qos=normal,single defaultqos=normal",
)
MODELS = {"n1": "a100", "n2": "v100", "n3": "a100", "n4": "v100"}
QUARTER, WHOLE = "--colo --colo-mem=20G --colo-util=10", "--colo --colo-mem=80G"


class FourNodes(AccountedSite):
    nodes = tuple(MODELS)


@pytest.fixture(scope="module")
def sandbox():
    if os.geteuid() or not debian.available():
        pytest.skip("needs root, to act as two users, and Debian's slurmdbd")
    site = {"site": FourNodes, "amendment": SITE + UNTYPED * MIXED}
    with temporary_sandbox(2, 2, slurm=SLURM, mixed=MIXED, **site) as sandbox:
        cluster = Cluster(sandbox, sandbox.folder)
        for command in ACCOUNTS:
            cluster.out("sacctmgr", "-i", *command.split())
        trial = "sbatch", "--test-only", "--qos=single", "--wrap=:"
        cluster.wait(lambda: not User(cluster, BOB).run(*trial).returncode, "the accounts")
        with cluster.without("dispatcher"):  # or it would read them within a minute
            pass
        yield sandbox


def outcome(user, options):
    """Slurm's refusal; or the job's partition, its GPU model and its bill."""
    done = user.run("sbatch", "--parsable", *options.split(), "--wrap=sleep 300")
    if done.returncode:
        return done.stderr.splitlines()[-1]
    job = user.cluster.job(done.stdout.strip()).wait_running()
    billing = int(re.findall(r"billing=(\d+)", job.show())[-1])
    found = job.field("Partition"), MODELS[job.field("NodeList")], billing, job.shares
    job.cancel()
    return found


def test_seeded_jobs_are_refused_placed_and_billed_as_their_twins(users):
    rng, kinds = random.Random(22), set()
    for _ in range(30):
        user, partition = rng.choice(users), rng.choice(["old", "condo", "scavenge"])
        models = ["a100:", "v100:"] + [""] * (partition != "scavenge")
        options = (
            f"-p {partition} --gres=gpu:{rng.choice(models)}{rng.choice([1, 1, 2])} "
            f"--qos={rng.choice(['normal', 'normal', 'single', 'gpuonly'])} "
            f"--time={rng.choice([5, 5, 5, 90])}"
        )
        plain, shared = outcome(user, options), outcome(user, f"{QUARTER} {options}")
        if isinstance(plain, str):
            assert isinstance(shared, str), (user.uid, options)
            kinds.add("refused")
        else:
            billing = plain[2] // 4 if shared[3] else plain[2]
            assert shared[:3] == (*plain[:2], billing), (user.uid, options)
            assert shared[3] == ("gpuonly" not in options)
            kinds.add(plain[:2])
    assert {"refused", ("old", "v100"), ("condo", "a100")} < kinds


@pytest.mark.parametrize(("low", "high"), [("", ""), (WHOLE, WHOLE), ("", WHOLE), (WHOLE, "")])
def test_the_condo_preempts_scavengers_and_nobody_else_is_preempted(users, low, high):
    if low != high and not MIXED:
        pytest.skip("the two kinds of job meet only on mixed nodes")
    owner, guest = users
    full = f"--gres=gpu:a100:2 -w {'n1' if low or high else 'n3'}"
    scavenger = guest.submit(f"{low} {full} -p scavenge", "sleep 300").wait_running()
    first = owner.submit(f"{high} {full} -p condo", "sleep 300").wait_running()
    assert scavenger.wait_ended() == "PREEMPTED"
    waiting = [
        guest.submit(f"{low} {full} -p scavenge", "true"),
        owner.submit(f"{high} {full} -p condo", "true"),
    ]
    owner.submit("-p old --gres=gpu:1", "true").wait_ended()  # so Slurm has been through its queue
    assert [job.field("JobState") for job in (first, *waiting)] == ["RUNNING", "PENDING", "PENDING"]
    first.cancel()
    assert waiting[1].wait_ended() == "COMPLETED"


@pytest.mark.skipif(not MIXED, reason="tickets are for mixed nodes")
def test_a_job_of_two_nodes_wins_them_by_ticket(cluster, users):
    both = "-p scavenge -N2 -w n[1-2] --gres=gpu:2"
    full = users[0].submit(both, "sleep 300").wait_running()
    shared = users[1].submit(f"{QUARTER} {both}", "sleep 300")
    shared.wait_reason("queues with the ordinary jobs")
    later = users[0].submit(f"{both} --nice=100", "true")
    full.cancel()
    assert (shared.wait_running().shares, later.field("JobState")) == (True, "PENDING")
