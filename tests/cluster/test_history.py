"""`colo history` against the real dispatcher, and what it does to placement."""

import json
import uuid

import pytest

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"


@pytest.fixture
def profile(cluster):
    """The name of a light job's log, imported."""
    name = f"light-{uuid.uuid4().hex[:8]}"
    rows = (f"2025/03/14 10:{n:02}:00.000, 0, 20 %, 4096 MiB\n" for n in range(30))
    (cluster.work / "gpu.csv").write_text(HEADER + "".join(rows))
    history(cluster, "import", "gpu.csv", "--profile", name)
    return name


def history(cluster, *arguments):
    return cluster.out("colo", "history", *arguments)


def test_an_imported_log_lets_jobs_share_until_it_is_forgotten(cluster, profile):
    options = f"--colo --colo-profile={profile} --gres=gpu:1"
    first, second = (cluster.submit(options, "sleep 300") for _ in range(2))
    assert first.gpu() == second.gpu()

    history(cluster, "forget", profile)
    third = cluster.submit(options, "sleep 300")
    assert third.gpu() != first.gpu()
    assert "(80 GiB, " in third.stderr


def test_a_recorded_run_is_shown_and_survives_export_and_import(cluster):
    script = cluster.script("colo emulate train --util 50 --mem 2G --seconds 6")
    job = cluster.submit(f"--colo --gres=gpu:1 {script}")
    assert job.wait_ended() == "COMPLETED"
    cluster.wait(lambda: script.name in history(cluster, "list"), "the run to be recorded")
    shown = history(cluster, "show", script.name, "--json")
    (run,) = json.loads(shown)["runs"]
    assert (run["job_id"], run["peak_mem_mib"]) == (job.id, 2048)

    history(cluster, "export", script.name, "-o", "saved.jsonl")
    history(cluster, "forget", "--run", job.id)
    assert script.name not in history(cluster, "list")
    history(cluster, "import", "saved.jsonl")
    assert history(cluster, "show", script.name, "--json") == shown
