"""Mixed nodes: ordinary and --colo jobs take turns on the same GPUs. One node, with four."""

import os
import re

import pytest
from cluster.conftest import Cluster

from slurm_colo.model import ColoError
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox
from slurm_colo.slurm.records import TOP_PRIORITY
from slurm_colo.slurm.request import Binding, read_binding, with_binding

SMALL = "--colo --colo-mem=8G --colo-util=20 --gres=gpu:1"
LARGE = "--colo --colo-mem=76G --colo-util=20"
SLEEP = "sleep 300"


@pytest.fixture(scope="module")
def mixed():
    release = max(os.environ.get("COLO_TEST_SLURM", ""), "24.11")
    with temporary_sandbox(1, 4, slurm=release, mixed=True) as sandbox:
        yield sandbox


@pytest.fixture
def cluster(mixed, tmp_path):
    cluster = Cluster(mixed, tmp_path)
    yield cluster
    cluster.drain()


def gpus(job):
    allocated = re.search(r"CPU_IDs.* GRES=(\S+)", job.wait_running().show())[1]
    return set(re.findall(r"(?:gpu|shard):g(\d+):[1-9]", allocated))


def tickets(cluster):
    lines = cluster.out("squeue", "-h", "-t", "PD,R", "-o", "%i %j").splitlines()
    return {
        m[2]: cluster.job(m[1]) for x in lines if (m := re.match(r"(\d+) colo-ticket:(\w+)", x))
    }


def ticket_of(job):
    return job.cluster.wait(lambda: tickets(job.cluster).get(job.id), f"job {job.id}'s ticket")


def ordinary(cluster, count, options=""):
    return cluster.submit(f"--gres=gpu:{count} {options}", SLEEP)


def test_old_slurm_is_refused_with_the_reason(tmp_path):
    with pytest.raises(ColoError, match=r"need Slurm 24\.11 or later, and this is 22\.05: older"):
        Sandbox(tmp_path / "old").up(slurm="22.05", mixed=True)


def test_a_whole_gpu_job_never_meets_a_tenant(cluster):
    holder = ordinary(cluster, 3).wait_running()
    first, second = cluster.submit(SMALL, SLEEP), cluster.submit(SMALL, SLEEP)
    shared = gpus(first)
    assert shared == gpus(second) == set("0123") - gpus(holder)
    waiter = cluster.submit("--gres=gpu:a100:1", "env; echo done; sleep 300")
    first.cancel()
    cluster.out("scontrol", "reconfigure")  # which rebuilds the books, as a restart does
    cluster.submit("--priority=9", "true").wait_ended()  # so the scheduler has looked again
    assert waiter.field("JobState") == "PENDING"
    second.cancel()
    assert gpus(waiter) == shared
    waiter.wait_log("(?m)^done")
    assert not re.search("MPS|colo:", waiter.log())
    assert not cluster.mps_directories()


def test_requests_that_name_the_model_keep_working(cluster):
    show = "printenv CUDA_VISIBLE_DEVICES"
    forms = {  # and how many GPUs each task sees
        "--gres=gpu:a100": [1],
        "--gres=gpu:a100:2": [2],
        "--gpus=a100:2 --prefer=a100": [2],
        "--gpus-per-node=a100:1": [1],
        "--gpus-per-task=a100:1 -n 2": [1, 1],
        "--tres-per-task=gres/gpu:a100=1 -n 1": [1],
    }
    jobs = {f: cluster.submit(f, f"srun {show} && srun {f} {show}") for f in forms}
    for form, job in jobs.items():
        assert job.wait_ended() == "COMPLETED", (form, job.log())
        assert [len(line.split(",")) for line in job.log().split()] == forms[form] * 2, form
        assert "a100" in job.field("Features")
    assert re.fullmatch(r"\d,\d\n", cluster.out("srun", "--gres=gpu:a100:2", *show.split()))
    assert cluster.out("salloc", "--gpus=a100:1", "srun", *show.split()).strip().isdigit()
    for constraint in ("a100*1", "a100|a100", "[a100|a100]"):
        cluster.out("sbatch", "--test-only", "-G", "a100:1", "-C", constraint, "--wrap", show)
    changed = cluster.submit("--hold --gres=gpu:1", show)
    cluster.out("scontrol", "update", f"JobId={changed.id}", "Gres=gpu:a100:2")
    assert (changed.field("TresPerNode"), changed.field("Features")) == ("gres/gpu:2", "a100")


def test_nobody_reaches_a_tenants_gpu_past_the_dispatcher(cluster):
    for options in ("--gres=gpu:h100:1", "--gres=shard:10", "-p colo -J colo-ticket:1:0 -G 1"):
        assert cluster.run("sbatch", *options.split(), "--wrap", "true").returncode, options
    held = cluster.submit("--hold", "true")
    assert cluster.run("scontrol", "update", f"JobId={held.id}", "Gres=shard:10").returncode


def test_a_ticket_wins_its_job_a_turn_in_order_and_then_goes(cluster):
    holders = [ordinary(cluster, count).wait_running() for count in (1, 1, 2)]
    before = ordinary(cluster, 1)
    job = cluster.submit(f"{SMALL} -c 3 --mem=5G -t 7", SLEEP)
    assert "queues with the ordinary jobs" in job.stderr
    asked = [ticket_of(job).field(name) for name in ("NumCPUs", "MinMemoryNode", "TimeLimit")]
    assert asked == ["3", "5G", "00:07:00"]
    after = ordinary(cluster, 1)

    holders[0].cancel()
    before.wait_running()
    freed = gpus(holders[1])
    holders[1].cancel()
    assert gpus(job) == freed
    assert after.field("JobState") == "PENDING"
    assert not tickets(cluster)
    cluster.wait(lambda: job.field("Priority") == after.field("Priority"), "its own priority")


def test_a_ticket_follows_its_jobs_priority_and_request(cluster):
    holder = ordinary(cluster, 4).wait_running()
    job = cluster.submit(f"{SMALL} --priority=50", SLEEP)
    rival = ordinary(cluster, 4, "--priority=30")
    assert ticket_of(job).field("Priority") == "51"  # so that it also wins a tie
    cluster.out("scontrol", "update", f"JobId={job.id}", "Priority=10", "TimeLimit=9")
    cluster.wait(lambda: ticket_of(job).field("TimeLimit") == "00:09:00", "a new ticket")
    assert ticket_of(job).field("Priority") == "10"
    holder.cancel()
    rival.wait_running()
    assert job.field("JobState") == "PENDING"


def test_joiners_do_not_starve_a_job_of_four_gpus(cluster):
    tenant = cluster.submit(f"{SMALL} -t 10", SLEEP).wait_running()
    large = ordinary(cluster, 4, "-t 5")
    brief = cluster.submit(f"{SMALL} -t 5 --nice=3", SLEEP)
    longer = cluster.submit(f"{SMALL} -t 20", SLEEP)
    assert gpus(brief) == gpus(tenant)
    guests = [read_binding(job.show()).guest for job in (tenant, brief)]
    assert guests == [False, True]
    cluster.wait(lambda: brief.field("Nice") == "3", "its --nice to be back")
    ticket_of(longer)
    tenant.cancel()
    brief.cancel()
    large.wait_running()
    assert longer.field("JobState") == "PENDING"
    large.cancel()
    longer.wait_running()


def test_a_colo_job_of_several_gpus_is_not_starved(cluster):
    holders = [ordinary(cluster, 2).wait_running() for _ in range(2)]
    job = cluster.submit(f"{SMALL} --gres=gpu:a100:4", SLEEP)
    later = ordinary(cluster, 1)
    for holder in holders:
        holder.cancel()
    assert gpus(job) == set("0123")
    assert job.field("JOB_GRES").startswith("shard:")
    assert later.field("JobState") == "PENDING"


def test_tickets_go_with_their_jobs_and_across_a_crash(cluster):
    holder = ordinary(cluster, 4).wait_running()
    kept, held, cancelled = (cluster.submit(f"{LARGE} -G 1", SLEEP) for _ in range(3))
    ticket_of(cancelled)
    cluster.out("scontrol", "hold", held.id)
    cluster.wait(lambda: held.id not in tickets(cluster), "the held job's ticket to go")
    with cluster.without("dispatcher"):
        cancelled.cancel()
    cluster.wait(lambda: list(tickets(cluster)) == [kept.id], "one ticket")
    holder.cancel()
    kept.wait_running()


def test_without_the_dispatcher_a_ticket_ends_and_restore_starts_the_job(cluster):
    first, rest = ordinary(cluster, 1).wait_running(), ordinary(cluster, 3).wait_running()
    job = cluster.submit(f"{SMALL} --gres=gpu:a100:1", SLEEP)
    pair = cluster.submit(f"{SMALL} --gres=gpu:2", SLEEP)
    ticket, _ = ticket_of(job), ticket_of(pair)
    with cluster.without("dispatcher"):
        first.cancel()
        assert ticket.wait_ended() == "COMPLETED"
        assert "whole GPUs: 2" in cluster.out("colo", "restore")
        assert not tickets(cluster)
        assert gpus(job).isdisjoint(gpus(rest))
        rest.cancel()
        job.cancel()
        assert len(gpus(pair)) == 2


def test_a_job_that_lost_the_race_for_its_gpu_stops_blocking_the_node(cluster):
    holder = ordinary(cluster, 4).wait_running()
    with cluster.without("dispatcher"):  # bind it as a tick would have, had it seen GPU 0 empty
        job = cluster.submit(SMALL, SLEEP)
        comment = with_binding(job.field("AdminComment"), Binding("n1", (0,), 10, 2**31, "x"))
        bind = "Gres=shard:g0:10", "StartTime=now", f"Priority={TOP_PRIORITY}"
        cluster.out("scontrol", "update", f"JobId={job.id}", *bind, f"AdminComment={comment}")
    ticket_of(job)
    assert "an ordinary job took its GPU" in (cluster.folder / "log/dispatcher.log").read_text()
    cluster.wait(lambda: int(job.field("Priority")) < 1000, "its own priority")
    holder.cancel()
    assert len(gpus(job)) == 1


def test_a_requeued_job_waits_its_turn_again(cluster):
    job = cluster.submit(SMALL, SLEEP).wait_running()
    cluster.out("scontrol", "requeue", job.id)
    job.wait_reason("requeued")
    cluster.wait(lambda: int(job.field("Priority")) < 1000, "its own priority")
    ordinary(cluster, 4).wait_running()


def test_a_lease_runs_out_for_a_job_that_is_first_in_line(cluster):
    whole = "--colo --colo-mem=70G --colo-util=100 --gres=gpu:4"
    long = cluster.submit(
        f"{whole} --colo-lease=3s --signal=B:USR1@30 --time=1-0",
        "trap 'touch saved; exit 0' USR1; touch began; sleep 300 & wait",
    )
    cluster.wait((cluster.work / "began").exists, "it to begin")
    short = cluster.submit(f"{whole} --time=1", "test -e saved")
    later = ordinary(cluster, 1, "--nice=100")
    assert short.wait_ended() == "COMPLETED"
    assert long.field("Restarts") == "1"
    later.cancel()
