"""The main job: --colo jobs share GPUs, and other jobs notice nothing."""

import json
import re
from pathlib import Path

SMALL = "--colo --colo-mem=12G --colo-util=30 --gres=gpu:1"
TRAIN = "colo emulate train --util {} --mem {} --seconds {}"
LONG = TRAIN.format(30, "4G", 300)


def environment(job):
    job.wait_log("(?m)^done$")
    return dict(line.partition("=")[::2] for line in job.log().splitlines())


def test_jobs_that_fit_share_a_gpu_and_others_do_not(cluster):
    first = cluster.submit(SMALL, LONG)
    second = cluster.submit(f"{SMALL} --colo-threads=50", LONG)
    busy = cluster.submit("--colo --colo-mem=12G --colo-util=90 --gres=gpu:1", "sleep 300")
    large = cluster.submit("--colo --colo-mem=75G --colo-util=5 --gres=gpu:1", "sleep 300")
    unknown = cluster.submit("--colo --gres=gpu:1", "sleep 300")

    assert first.gpu() == second.gpu()
    assert len({job.gpu() for job in (first, busy, large, unknown)}) == 4
    node, number = first.gpu()
    assert re.fullmatch(
        rf"job {second.id} shares {node} GPU {number} with job {first.id} "
        r"\(correlation n/a, 12 GiB, 50% of threads\): .+\n",
        second.stderr,
    )
    assert second.field("JOB_GRES") == f"shard:g{number}:15"
    assert "(80 GiB, " in unknown.stderr

    server = first.wait_log(r"attached to MPS server (\d+), 100% of threads, memory limit 12 GiB")
    assert second.wait_log(r"attached to MPS server (\d+), 50% of threads")[1] != server[1]
    cluster.wait(lambda: second.status().get("memory_mib") == 4096, "its memory in colo-status")
    (gpu,) = (g for g in cluster.status()["gpus"] if len(g["jobs"]) == 2)
    assert (gpu["node"], gpu["index"], gpu["sharing"]) == (node, int(number), "time-sliced")
    assert gpu["uuid"] in first.log()
    assert {job["job_id"]: job["threads_pct"] for job in gpu["jobs"]} == {
        first.id: 100,
        second.id: 50,
    }


def test_runs_without_colo_become_the_history_that_places_the_next(cluster):
    script = cluster.script(TRAIN.format('"$1"', '"$2"', '"${RUN_S:-300}"'))
    kinds = ["30 4G", "35 6G", "95 4G"]
    alone = [cluster.submit(f"--gres=gpu:1 --export=ALL,RUN_S=12 {script} {k}") for k in kinds]
    assert [job.wait_ended() for job in alone] == ["COMPLETED"] * 3
    cluster.wait(lambda: cluster.out("colo", "history", "list").count(script.name) == 3, "history")

    # Adding the option as an #SBATCH line must not make it another script.
    script.write_text(script.read_text().replace("\n", "\n#SBATCH --colo\n", 1))
    light, other, busy = (cluster.submit(f"--gres=gpu:1 {script} {kind}") for kind in kinds)
    assert light.gpu() == other.gpu() != busy.gpu()
    other.wait_log("no memory limit")
    assert 6 / 80 * 100 < int(other.field("JOB_GRES").rpartition(":")[2]) < 15


def test_a_job_without_colo_is_untouched(cluster):
    neighbour = cluster.submit(SMALL, LONG).wait_running()
    job = cluster.submit("--gres=gpu:a100:2", "env; echo done; sleep 300")
    assert job.stderr == ""
    assert job.gpu() == ("n3", "0-1")
    assert (job.field("Partition"), job.field("AdminComment")) == ("gpu", None)
    env = environment(job)
    assert env["CUDA_VISIBLE_DEVICES"] == "0,1"
    ours = {name for name in env if re.search("COLO|MPS|SPANK", name)}
    assert ours - {"COLO_TEST_SLURM", "COLO_NOTICES"} == {
        "COLO_CONFIG",
        "COLO_EMULATOR",
    }  # from env.sh
    assert "colo:" not in job.log()
    assert neighbour.gpu()[0] != "n3"


def test_a_job_submitted_by_a_colo_job_inherits_nothing(cluster):
    inner = "sbatch --parsable --gres=gpu:1 --wrap 'env; echo done'"
    outer = cluster.submit(f"{SMALL} --colo-threads=20", inner)
    job = cluster.job(outer.wait_log(r"(?m)^\d+$")[0])
    assert not [name for name in environment(job) if re.match("CUDA_MPS|COLO_(SOCK|MEM)", name)]
    assert job.field("Partition") == "gpu"


def test_steps_get_the_limits_even_with_a_bare_environment(cluster):
    job = cluster.submit(f"{SMALL} --colo-threads=40", "srun --export=NONE $(which env); echo done")
    env = environment(job)
    assert env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "40"
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=12288MB"
    # The user guide has containers mount this one folder.
    assert Path(env["COLO_SOCKET"]).parent in Path(env["CUDA_MPS_PIPE_DIRECTORY"]).parents


def test_a_job_waits_with_a_reason_and_starts_when_there_is_room(cluster):
    whole = "--colo --colo-mem=70G --no-requeue --gres=gpu:1 -w n1"
    tenants = [cluster.submit(whole, "sleep 300") for _ in range(4)]
    late = cluster.submit(f"{whole} -J '[red]\x1b[2J\nname'", "sleep 300")
    assert f"job {late.id} waits: no GPU in use has 70 GiB free" in late.stderr
    late.wait_reason("70 GiB")
    screen = cluster.out("colo-status")
    assert "[red]\\x1b[2J" in screen
    assert "\x1b" not in screen
    freed = tenants[2].gpu()
    tenants[2].cancel()
    assert late.gpu() == freed


def test_a_sweep_starts_sharing_once_its_first_tasks_have_been_observed(cluster):
    array = cluster.submit(
        f"--colo --requeue --gres=gpu:1 -w n1 --array=0-4 {cluster.script(LONG)}"
    )
    assert f"array {array.id}: 4 of 5 tasks placed" in array.stderr
    first = [cluster.job(f"{array.id}_{task}").gpu() for task in range(4)]
    assert len(set(first)) == 4
    assert cluster.job(f"{array.id}_4").gpu() in first


def test_running_out_of_memory_is_explained_and_remembered(cluster):
    options = "--colo --colo-profile=grows --colo-util=20 --gres=gpu:1"
    job = cluster.submit(f"{options} --colo-mem=8G", TRAIN.format(20, "9G", 300))
    assert job.wait_ended() == "FAILED"
    job.wait_log(r"colo: this job ran out of GPU memory under its --colo-mem \(8 GiB\)")
    cluster.wait(lambda: "grows" in cluster.out("colo", "history", "list"), "its history")
    again = cluster.submit(f"{options} --requeue", "sleep 300")
    assert "ran out of" in again.stderr
    assert 10 < int(again.wait_running().field("JOB_GRES").rpartition(":")[2]) < 100


def test_status_has_the_documented_keys(cluster):
    job = cluster.submit(SMALL, "sleep 300").wait_running()
    held = cluster.submit(f"{SMALL} --hold", "true")
    cluster.wait(lambda: "role" in job.status(), "the job in colo-status")
    status = json.loads(cluster.out("colo-status", "--json"))
    assert len({gpu["uuid"] for gpu in status["gpus"]}) == 12
    assert job.status().items() >= {"role": "train", "paused_pct": 0, "slo": None}.items()
    assert [(w["job_id"], "held" in w["reason"]) for w in status["waiting"]] == [(held.id, True)]
