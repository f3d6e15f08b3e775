"""Limits, billing and priority, with a real slurmdbd."""

import os
import re
from functools import partial
from pathlib import Path

import psutil
import pytest
from cluster.accounted import accounted_sandbox, make_lab

SMALL = "--colo --colo-mem=8G --colo-util=10"
LARGE = "--colo --colo-mem=60G --colo-util=10 --no-requeue"  # so it lends nothing
FOREVER = "exec sleep 600"


@pytest.fixture(scope="module")
def sandbox():
    with accounted_sandbox(os.environ.get("COLO_TEST_SLURM")) as sandbox:
        yield sandbox


@pytest.fixture
def lab(cluster):
    return partial(make_lab, cluster)


def test_the_database_listens_on_loopback_only(cluster):
    for name in "mariadb", "slurmdbd":
        sockets = cluster.daemon(name).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_plan_finds_sacct_s_gpu_jobs_and_says_what_this_site_does_not_gather(cluster, lab):
    cluster.submit(f"--gres=gpu:1 {lab()}", "sleep 1").wait_ended()
    plan = partial(cluster.run, "colo", "plan", "--sacct", "2020-01-01")
    cluster.wait(lambda: "sacct has no gres/gpumem" in plan().stderr, "sacct to list the job")


def test_a_limit_of_one_gpu_keeps_shared_jobs_to_one(cluster, lab):
    labs = {
        "its user in QOS .*MaxTRESPerUser": lab(qos="MaxTRESPerUser=gres/gpu=1"),
        "account .* in QOS .*MaxTRESPerAccount": lab(qos="MaxTRESPerAccount=gres/gpu=1"),
        "^QOS .*GrpTRES gres/gpu:a100=1": lab(qos="GrpTRES=gres/gpu:a100=1"),
        "its user in account .*GrpTRES": lab(user="GrpTRES=gres/gpu=1"),
        "account over.*GrpTRES": lab(parent="GrpTRES=gres/gpu=1"),
    }
    jobs = {
        reason: [cluster.submit(f"{size} {ours}", FOREVER) for size in (LARGE, LARGE, SMALL)]
        for reason, ours in labs.items()
    }
    for reason, (first, over, beside) in jobs.items():
        assert beside.gpu() == first.gpu()
        over.wait_reason(reason)
        assert "colo-bound" not in over.field("AdminComment")


def test_a_job_over_a_limit_blocks_nobody_and_starts_when_it_may(cluster, lab):
    ours, theirs = lab(qos="MaxTRESPerUser=gres/gpu=2"), lab()
    whole = cluster.submit(f"--gres=gpu:1 {ours}", FOREVER).wait_running()
    # Tasks of unknown size hold few shards, though each has a GPU to itself.
    array = cluster.submit(f"--colo --array=0-1 {ours}", FOREVER)
    first, second = (cluster.job(f"{array.id}_{task}") for task in (0, 1))
    first.wait_running()
    second.wait_reason("has used 2 of 2 GPUs")
    cluster.submit(f"{LARGE} {theirs}", FOREVER).wait_running()
    assert second.field("JobState") == "PENDING"
    whole.cancel()
    second.wait_running()


def test_limits_on_one_job(cluster, lab):
    ours = lab(qos="MaxTRESMinsPerJob=gres/gpu=60", parent="MaxTRESPerJob=gres/gpu=1")
    wide = cluster.submit(f"{SMALL} --gres=gpu:2 --time=10 {ours}", FOREVER)
    long = cluster.submit(f"{SMALL} --time=61 {ours}", FOREVER)
    cluster.submit(f"{SMALL} --time=60 {ours}", FOREVER).wait_running()
    wide.wait_reason(r"more GPUs than .*MaxTRESPerJob gres/gpu=1\); cancel it")
    long.wait_reason(r"more GPU-minutes than .*MaxTRESMinsPerJob gres/gpu=60\); lower its --time")


def test_a_limit_holds_whole_gpus_that_come_after_shared_ones(cluster, lab):
    ours = lab(parent="GrpTRES=gres/gpu=2")
    shared = cluster.submit(f"{LARGE} {ours}", FOREVER).wait_running()
    array = cluster.submit(f"--gres=gpu:1 --array=0-2 {ours}", FOREVER)
    first, second, third = (cluster.job(f"{array.id}_{task}") for task in range(3))
    first.wait_running()
    cluster.wait(lambda: "has reached its limit" in second.show(), "the others to be kept back")
    cluster.submit(f"--gres=gpu:1 {lab()}", FOREVER).wait_running()
    assert second.field("JobState") == "PENDING"
    shared.cancel()
    second.wait_running()
    assert (second.field("AdminComment") or "", third.field("JobState")) == ("", "PENDING")


def test_a_limit_holds_jobs_that_are_restored(cluster, lab):
    ours = lab(qos="MaxTRESPerUser=gres/gpu=1")
    with cluster.without("dispatcher"):
        first, second = (cluster.submit(f"{SMALL} {ours}", FOREVER) for _ in range(2))
        assert "whole GPUs: 1" in cluster.out("colo", "restore")
        assert "billing=100," in first.wait_running().show()
        assert second.field("EligibleTime") == "Unknown"
        first.cancel()
        second.wait_running()


def test_jobs_at_one_of_slurms_own_limits_leave_the_gpus_to_others(cluster, lab):
    ours, theirs = lab(qos="MaxJobsPerUser=1"), lab()
    cluster.submit(f"{LARGE} {ours}", FOREVER).wait_running()
    array = cluster.submit(f"{LARGE} --array=0-99 {ours}", FOREVER)
    cluster.submit(f"{LARGE} {theirs}", FOREVER).wait_running()
    cluster.job(f"{array.id}_99").wait_reason("limit of Slurm's .QOSMaxJobsPerUserLimit")


def test_sacct_bills_each_job_by_its_share(cluster, lab):
    ours = lab()
    shares = {
        "--gres=gpu:1": "billing=100 gres/gpu=1",
        "--colo --colo-mem=20G --colo-util=10": "billing=25 gres/colo:a100=25",
        "--colo --colo-mem=8G --colo-util=10 --gres=gpu:2": "billing=20 gres/colo:a100=20",
        "--colo": "billing=100 gres/colo:a100=100",
    }
    jobs = {cluster.submit(f"{key} {ours}", "true").id: value for key, value in shares.items()}

    def billed():
        query = "-nPX", "--state=CD", "-S", "now-1hour", "-E", "now", "--format=JobID,AllocTRES"
        lines = cluster.out("sacct", *query, "-j", ",".join(jobs)).splitlines()
        return len(lines) == len(jobs) and dict(line.split("|") for line in lines)

    for job_id, tres in cluster.wait(billed, "sacct to list the jobs").items():
        counted = ("billing=", "gres/gpu=", "gres/colo:")
        assert " ".join(t for t in tres.split(",") if t.startswith(counted)) == jobs[job_id]


def test_each_run_of_a_requeued_job_is_listed_with_its_own_bill(cluster, lab):
    job = cluster.submit(f"{SMALL} --requeue {lab()}", FOREVER).wait_running()
    cluster.wait(lambda: job.status().get("role"), "its watcher to report it")
    comment = cluster.out("squeue", "-h", "-j", job.id, "-O", "admin_comment:2000").strip()
    setback = comment.replace("setbacks=0", "setbacks=1").replace("8G", "40G")
    cluster.out("scontrol", "update", f"JobId={job.id}", f"AdminComment={setback}")
    cluster.out("scontrol", "requeue", job.id)
    query = "sacct", "-DnPX", "-S", "now-1hour", "-E", "now", "-o", "JobID,State,AllocTRES"
    runs = rf"(?ms)^{job.id}\|REQUEUED\|billing=10,.*^{job.id}\|RUNNING\|billing=50,"
    cluster.wait(lambda: re.search(runs, cluster.out(*query)), "both runs in sacct")


def test_the_guides_command_sums_gpu_hours_by_account(cluster, lab):
    guide = (Path(__file__).parents[2] / "docs/guides/limit-and-bill.md").read_text()
    command = re.search(r"```sh\n(sacct .*?)```", guide, re.S)[1]
    ours = lab()
    shares = {"--gres=gpu:2": 2, "--colo --colo-mem=20G --colo-util=10": 0.25}
    jobs = {cluster.submit(f"{key} {ours}", "sleep 3").id: gpus for key, gpus in shares.items()}

    def elapsed():
        query = "-nPX", "--state=CD", "-S", "now-1hour", "-E", "now", "--format=JobID,ElapsedRaw"
        lines = cluster.out("sacct", *query, "-j", ",".join(jobs)).splitlines()
        return len(lines) == len(jobs) and dict(line.split("|") for line in lines)

    seconds = cluster.wait(elapsed, "sacct to list the jobs")
    whole, shared = (gpus * int(seconds[job_id]) for job_id, gpus in jobs.items())
    row = f"{ours.rpartition('=')[2]} {whole:.2f} {shared:.2f} {whole + shared:.2f}"

    def sums():
        # Our jobs are too short to show in hours.
        lines = cluster.out("sh", "-c", command.replace("/ 3600", "")).splitlines()
        return [line.split() for line in lines]

    # sacct can know a short job by its id some seconds before it lists it by time.
    cluster.wait(lambda: row.split() in sums(), f"the guide's command to print {row!r}")


def test_the_gpu_weight_that_parking_hides_still_decides(cluster, lab):
    ours = lab()
    full = cluster.submit(f"{LARGE} --gres=gpu:8 {ours}", FOREVER).wait_running()
    narrow = cluster.submit(f"{LARGE} {ours}", FOREVER)
    wide = cluster.submit(f"{LARGE} --gres=gpu:8 {ours}", FOREVER)
    assert narrow.field("Priority") == wide.field("Priority")
    full.cancel()
    wide.wait_running()
    assert narrow.field("JobState") == "PENDING"


def test_the_partitions_qos_comes_first_even_while_slurmdbd_is_away(cluster, lab):
    ours = lab(qos="MaxTRESPerUser=gres/gpu=4")
    change = "sacctmgr", "-i", "modify", "qos", "normal", "set"
    cluster.out(*change, "MaxTRESPerUser=gres/gpu=1")
    try:
        cluster.submit(f"{LARGE} {ours}", FOREVER).wait_running()
        with cluster.without("slurmdbd"):
            cluster.submit(f"{LARGE} {ours}", FOREVER).wait_reason("QOS normal has used 1 of 1")
    finally:
        cluster.wait(
            lambda: not cluster.run(*change, "MaxTRESPerUser=gres/gpu=-1").returncode, "it"
        )


def test_an_operator_stops_sharing_at_once_and_a_user_cannot(cluster, users, lab):
    operator, user = users
    cluster.out("sacctmgr", "-i", "add", "user", "daemon", "account=root", "adminlevel=operator")
    cluster.wait(lambda: "Operator" in cluster.out("scontrol", "show", "assoc_mgr"), "slurmctld")
    with cluster.without("dispatcher"):
        ours = f"{SMALL} {lab()}"
    first = cluster.submit(ours, FOREVER).wait_running()
    assert "only Slurm's operators" in user.run("colo", "sharing", "stop").stderr
    assert operator.run("colo", "sharing", "stop", "--node=n1").returncode == 0
    with cluster.without("dispatcher"):
        second = cluster.submit(ours, FOREVER)
    assert second.gpu() != first.gpu()
    assert "Stopped:    on n1" in user.run("colo", "sharing").stdout
    assert operator.run("colo", "sharing", "stop", "--submissions").returncode == 0
    assert not cluster.submit(f"{ours} -pgpu", "true").shares
    assert "nowhere" in operator.run("colo", "sharing", "resume").stdout
    assert cluster.submit(ours, FOREVER).gpu() in (first.gpu(), second.gpu())
    everyone = "colo", "report", "--since=2020-01-01", "--all-users", "--harmed"
    assert [each.run(*everyone).returncode for each in users] == [0, 1]


def test_an_ended_job_gets_its_jobstats_summary(cluster, lab):
    job = cluster.submit(f"{SMALL} {lab()}", "true")
    query = "sacct", "-nPX", "-j", job.id, "-o", "State,AdminComment"
    cluster.wait(lambda: "COMPLETED|colo/1" in cluster.out(*query), "our words in the accounts")
    program = cluster.script('[ "$*" = "-f -b $JOB" ] && echo Short'.replace("$JOB", job.id))
    program.chmod(0o755)
    code = (
        "from slurm_colo.dispatcher.jobstats import summarize;"
        "from slurm_colo.slurm.cluster import Cluster;"
        f"summarize('{program}', Cluster().job({job.id}))"
    )
    cluster.out(cluster.python, "-c", code)
    stored = "colo/1" if " 22.05" in cluster.out("sacct", "--version") else "JS1:Short\n"
    assert cluster.out(*query).startswith(f"COMPLETED|{stored}")
