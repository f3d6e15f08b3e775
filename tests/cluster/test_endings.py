"""When Slurm ends a job that we have paused, the job's TERM handler still runs."""

import time
from datetime import datetime

import pytest


@pytest.fixture
def preemption(reconfigure):
    reconfigure(
        slurm="PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
        "PartitionName=urgent Nodes=n1 PriorityTier=10 PreemptMode=OFF"
    )


def test_at_its_time_limit(cluster, paused_trainer):
    job = paused_trainer.job

    def run_out():
        # Again and again, since the watcher adds the paused time to a limit, if Slurm set one.
        # The time left in squeue would not do: it follows the limit, which is in whole minutes.
        end = job.field("EndTime")
        if end == "Unknown" or datetime.fromisoformat(end).timestamp() > time.time() + 5:
            cluster.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
        return job.field("JobState") != "RUNNING"

    cluster.wait(run_out, "the time limit")
    assert job.wait_ended() == "TIMEOUT"
    job.wait_log(r"steps=\d+")


def test_on_preemption(cluster, preemption, paused_trainer):
    cluster.submit("-p urgent -c 32", "true")
    assert paused_trainer.job.wait_ended() == "PREEMPTED"
    paused_trainer.job.wait_log(r"steps=\d+")
