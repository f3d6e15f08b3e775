"""No job is lost, stranded or double-booked, whatever happens to the dispatcher and to Slurm."""

import re

import pytest

from slurm_colo.sandbox import supervisor

SMALL = "--colo --colo-mem=8G --colo-util=30 -w n1"


def gpus(job):
    held = re.findall(r"shard:g(\d):([1-9]\d*)\(", job.wait_running().show())
    return {number: int(count) for number, count in held}


def test_restore_gives_each_parked_job_gpus_to_itself(cluster):
    tenant = cluster.submit(SMALL, "sleep 300")
    taken = gpus(tenant)
    with cluster.without("dispatcher"):
        plain = cluster.submit(f"{SMALL} --gres=gpu:a100:1", "colo emulate train --seconds 300")
        pair = cluster.submit("--colo --gres=gpu:2 -w n2", "sleep 300")
        held = cluster.submit(f"{SMALL} --hold", "sleep 300")
        later = cluster.submit(f"{SMALL} --begin=now+1hour", "true")
        assert re.search("whole GPUs: [24]", cluster.out("colo", "restore"))
        assert list(gpus(plain).values()) == [100]
        assert list(gpus(pair).values()) == [100, 100]
        plain.wait_log("attached to MPS")
        assert held.field("Reason") == "JobHeldUser"
        cluster.out("scontrol", "release", held.id)
        assert len({*taken, *gpus(plain), *gpus(held)}) == 3
        assert later.field("JobState") == "PENDING"
        assert "whole GPUs: 0" in cluster.out("colo", "restore")
    cluster.wait(lambda: "role" in held.status(), "the dispatcher to see the restored job")
    newcomer = cluster.submit("--colo --colo-mem=80G -w n1", "sleep 300")
    assert len({*taken, *gpus(plain), *gpus(held), *gpus(newcomer)}) == 4


def test_restore_avoids_tenants_that_slurmctld_may_have_forgotten(cluster):
    taken = gpus(cluster.submit(SMALL, "sleep 300"))
    supervisor.end([cluster.daemon("slurmctld")], grace_s=30)
    cluster.sandbox.up()
    with cluster.without("dispatcher"):
        jobs = [cluster.submit("--colo --colo-mem=80G -w n1", "sleep 300") for _ in range(4)]
        cluster.out("colo", "restore")

        def running():
            return [job for job in jobs if job.field("JobState") == "RUNNING"]

        cluster.wait(lambda: len(running()) >= 3, "three jobs to start")
        first = running()
        held = {number for job in first for number in gpus(job)}
        assert (len(first), len(held | set(taken))) == (3, 4)
        (last,) = (job for job in jobs if job not in first)
        supervisor.end([cluster.daemon("slurmctld")], grace_s=30)
        cluster.sandbox.up()
        cluster.submit("-w n3", "true").wait_ended()  # so Slurm has been through its queue
        assert last.field("JobState") == "PENDING"
        for job in first:
            job.cancel()
        assert set(gpus(last)) < held


@pytest.mark.parametrize("helper", ["dispatcher", "restore"])
def test_a_restored_job_leaves_a_node_that_was_chosen_for_it_and_then_drained(cluster, helper):
    try:
        with cluster.without("dispatcher"):
            job = cluster.submit("--colo --colo-mem=8G --colo-util=30 --hold", "sleep 300")
            comment = f"AdminComment={job.field('AdminComment')} colo-restored/1"
            detour = "Gres=shard:g0:100", "ReqNodeList=n1", "StartTime=now", comment  # as on 22.05
            cluster.out("scontrol", "update", f"JobId={job.id}", *detour)
            cluster.out("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
            cluster.out("scontrol", "release", job.id)
            gave_up = re.compile("ReqNodeNotAvail|Nodes.required")
            cluster.wait(lambda: gave_up.search(job.show()), "Slurm to give up on n1")
            if helper == "restore":
                cluster.out("colo", "restore")
                job.wait_running()
        assert job.wait_running().field("NodeList") == "n2"
    finally:
        cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")


def test_the_timer_restores_only_after_the_set_time(cluster):
    patient = (cluster.folder / "etc/colo.toml").read_text()
    config = cluster.work / "colo.toml"
    config.write_text(patient.replace("[dispatcher]", "[dispatcher]\nrestore_after_s = 0.001"))
    hasty = (
        "env",
        f"COLO_CONFIG={config}",
        cluster.python,
        "-m",
        "slurm_colo",
        "restore",
        "--if-down",
    )
    assert cluster.out(*hasty) == cluster.out(*hasty) == ""
    with cluster.without("dispatcher"):
        job = cluster.submit("--colo -w n2", "sleep 300")
        for _ in range(2):
            assert "keep waiting" in cluster.out("colo", "restore", "--if-down")
        assert job.field("TresPerNode") is None
        assert "whole GPUs: 1" in cluster.out(*hasty)
    assert cluster.out(*hasty) == ""


def test_shards_are_not_double_booked_after_slurmctld_and_the_dispatcher_restart(cluster):
    large = "--colo --colo-mem=64G --colo-util=10 --no-requeue -w n1"
    tenants = [cluster.submit(large, "sleep 300").wait_running() for _ in range(4)]
    with cluster.without("dispatcher"):
        late = cluster.submit("--colo --colo-mem=24G --colo-util=10 -w n1", "sleep 300")
        cluster.daemon("slurmctld").terminate()
        cluster.wait(lambda: not cluster.daemon("slurmctld"), "slurmctld to end")
    late.wait_reason("24 GiB")
    freed = tenants[1].gpu()
    tenants[1].cancel()
    assert late.gpu() == freed


def test_a_bound_job_that_slurm_refuses_is_parked_again_and_blocks_nobody(cluster):
    holder = cluster.submit("-L widget", "sleep 300").wait_running()
    refused = cluster.submit(f"{SMALL} -L widget", "sleep 300")
    refused.wait_reason(r"Slurm did not start it \(Licenses\)")
    cluster.submit("--colo --colo-mem=80G -w n1", "sleep 300").wait_running().cancel()
    holder.cancel()
    assert len(gpus(refused)) == 1


def test_a_node_drained_after_the_bind_strands_nothing(cluster):
    holder = cluster.submit("-L widget", "sleep 300").wait_running()  # keeps the bound job pending
    try:
        job = cluster.submit("--colo --colo-mem=8G --colo-util=30 -L widget", "sleep 300")
        node = cluster.wait(lambda: job.field("ReqNodeList").replace("(null)", ""), "its bind")
        cluster.out("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=test")
        holder.cancel()
        assert job.gpu()[0] != node
        assert len(gpus(job)) == 1
    finally:
        cluster.run("scontrol", "update", "NodeName=n1,n2", "State=RESUME")
