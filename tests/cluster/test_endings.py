"""When Slurm ends a job that we have paused, the job's TERM handler still runs."""

import pytest


@pytest.fixture
def preemption(reconfigure):
    reconfigure(
        slurm="PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
        "PartitionName=urgent Nodes=n1 PriorityTier=10 PreemptMode=OFF"
    )


def test_at_its_time_limit(cluster, paused_trainer):
    job = paused_trainer.job
    cluster.out("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    assert job.wait_ended() == "TIMEOUT"
    job.wait_log(r"steps=\d+")


def test_on_preemption(cluster, preemption, paused_trainer):
    cluster.submit("-p urgent -c 32", "true")
    assert paused_trainer.job.wait_ended() == "PREEMPTED"
    paused_trainer.job.wait_log(r"steps=\d+")
