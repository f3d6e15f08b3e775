import json

import pytest
from history.test_commands import ADMIN, ANN, BOB, recorded, site  # noqa: F401
from msgspec.structs import replace

from slurm_colo.cli import report as command
from slurm_colo.model import Cause, Latency, Sharing

HALF = {"neighbours": ["9"], "shared_s": 3600, "used_gpu_s": 1800, "slowdown": 1.25}


def hour(uid, job_id, day=0, **sharing):
    """A run of an hour, which starts so many days after 2023-11-14."""
    return replace(
        recorded(uid, job_id),
        run_id=f"{job_id}-{day}",
        started_s=1.7e9 + 86400 * day,
        duration_s=3600,
        sharing=Sharing(**(HALF | sharing)),
    )


@pytest.fixture
def report(site, monkeypatch):  # noqa: F811
    monkeypatch.setattr(command, "_ARRIVAL_S", 0)

    def ask(uid, line, *runs, status=0):
        site.store.add(runs)
        text = site.run(uid, line, status, command="report")
        return json.loads(text) if "--json" in line else text

    return ask


def test_time_lost_to_neighbours_is_not_counted_as_saved(report):
    run = hour(ANN, 7, paused_s=300, slowed_s=300, reserved_mib=8192)
    found = report(ANN, "7 --json", run)
    assert (found["slowdown"], found["shared_pct"], found["neighbours"]) == (1.2, 100, ["9"])
    assert found["gpu_hours_saved"] == pytest.approx((3000 - 1800) / 3600, abs=1e-4)
    text = report(ANN, "7")
    assert "4 GiB at its peak, of 8 GiB reserved" in text
    assert "--colo --colo-mem=5G --colo-util=50" in text


def test_no_size_is_advised_that_the_gpu_may_not_have(report):
    run = replace(hour(ANN, 7, reserved_mib=81920), peak_mem_mib=80000)
    assert "--colo --colo-util=50" in report(ANN, "7", run)


def test_a_requeued_run_is_a_loss_and_a_reused_id_is_another_job(report):
    first = hour(ANN, 7, 1, requeued="the owner woke")
    found = report(ANN, "7 --json", hour(ANN, 7, neighbours=["1"]), first)
    assert (found["ended"], found["gpu_hours_saved"]) == (False, -0.5)
    found = report(ANN, "7 --json", hour(ANN, 7, 2, shared_s=0, used_gpu_s=3600))
    assert (found["ended"], found["restarts"], found["gpu_hours_saved"]) == (True, 1, -0.5)
    assert (found["neighbours"], found["shared_pct"]) == (["9"], 50)


def test_a_slowdown_that_was_not_measured_is_unknown_and_costs_the_most_it_can(report):
    found = report(ANN, "7 --json", hour(ANN, 7, guessed_s=1800))
    assert (found["slowdown"], found["gpu_hours_saved"]) == (None, 0)


def test_an_array_is_the_sum_of_its_tasks(report):
    runs = [hour(ANN, name) for name in ("7_1", "7_2", "70", "70_1")]
    found = report(ANN, "7 --json", *runs)
    assert (found["tasks"], found["gpu_hours_saved"]) == (2, 1)
    assert report(ANN, "7_1 --json")["tasks"] == 1


def test_a_job_without_colo_is_told_what_to_give(report):
    text = report(ANN, "7", recorded(ANN, 7))
    assert "ran without --colo" in text
    assert "--colo-mem=5G" in text


def test_sums_cover_a_user_or_the_site_since_a_date(report):
    runs = hour(ANN, 1), hour(ANN, 2, 5), hour(BOB, 3, 5, paused_s=1800), recorded(ANN, 4)
    assert report(ANN, "--since 2023-01-01 --json", *runs)["gpu_hours_saved"] == 1
    assert "0.50 (50%)" in report(ANN, "--since 2023-11-17")
    whole = report(ADMIN, "--since 2023-11-17 --all-users --json")
    assert (whole["runs"], whole["slowed_runs"], whole["gpu_hours_saved"]) == (2, 1, 0.5)


def test_the_wait_the_bill_and_the_slo(report):
    latencies = [Latency("p99", each, 10, 0, True) for each in (150, 260)]
    run = hour(ANN, 7, paused_s=900, billed_pct=25, slo="p99:200ms", latencies=latencies)
    text = report(ANN, "7", replace(run, submitted_s=run.started_s - 90))
    assert "Waited:          0:01:30" in text
    assert "0.25 GPU-hours, against 0.75 on whole GPUs" in text
    assert "p99:200ms, met in 1 of 2 periods; at worst 260 ms" in text


def test_the_jobs_that_sharing_harmed_are_listed(report):
    runs = [
        hour(ANN, 1, failed=True),
        hour(ANN, 2, 5),
        hour(ANN, 3, 5, failed=True),
        hour(BOB, 4, 6, paused_s=1800),
        hour(BOB, 5, 7, requeued="the owner woke", cause=Cause.MEMORY),
    ]
    found = report(ADMIN, "--since 2023-11-17 --all-users --harmed --json", *runs)
    kinds = [(each["job_id"], each["kind"], each["cause"]) for each in found]
    assert kinds == [("3", "failed", ""), ("4", "slowed", ""), ("5", "restarted", "memory")]
    assert len(report(ANN, "--since 2023-01-01 --harmed").splitlines()) == 2


def test_users_see_only_their_own_and_cannot_write_the_sites_sums(report, site):  # noqa: F811
    assert "no GPU job 7 of yours" in report(BOB, "7", hour(ANN, 7), status=1)
    assert report(ADMIN, "7 --json")["colo"]
    assert "only an admin" in report(BOB, "--since 2023-01-01 --all-users", status=1)
    site.run(ANN, "export -o mine.jsonl")
    for uid, runs in (ANN, 0), (ADMIN, 1):
        site.run(ANN, "forget --all")
        site.run(uid, "import mine.jsonl")
        assert report(ANN, "--since 2023-01-01 --json")["runs"] == runs


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [("", 2, "either a JOB"), ("train.sh", 1, "not a job id"), ("--since May", 2, "%Y-%m-%d")],
)
def test_bad_input_is_told_the_way(report, line, status, words):
    assert words in report(ANN, line, status=status)
