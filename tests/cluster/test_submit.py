"""Submitting: what is refused, what the wrapper prints, and requests as people write them."""

import getpass
import re

import pytest

from slurm_colo.slurm.request import read_request

SMALL = "--colo --colo-mem=4G --colo-util=10"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--colo=both", "--colo=train or --colo=infer"),
        ("--colo --colo-mem=12", "such as --colo-mem=12G"),
        ("--colo --colo-mem=0G", "such as --colo-mem=12G"),
        ("--colo --colo-mem=96G", "exceeds the pool's largest GPU (80G); lower it or drop --colo"),
        ("--colo --colo-util=101", "from 0 to 100"),
        ("--colo --colo-util=nan", "from 0 to 100"),
        ("--colo --colo-threads=0", "from 1 to 100"),
        ("--colo --colo-slowdown=0.5", "1 or more"),
        ("--colo --colo-mem=4G --colo-slo=200ms", "such as --colo-slo=p99:200ms"),
        ("--colo --colo-mem=4G --colo-slo=p100:1s", "such as --colo-slo=p99:200ms"),
        ("--colo --colo-mem=4G --colo-slo=p99:1s --colo-metrics=70000", "PORT[/path]"),
        ("--colo --colo-profile=", "such as --colo-profile=resnet50"),
        ("--colo=train --colo-slo=p99:1s", "write --colo=infer"),
        ("--colo=infer", "such as --colo-mem=20G"),
        ("--colo --colo-metrics=8000", "add one, such as --colo-slo"),
        ("--colo-mem=4G", "add --colo"),
        ("--colo --exclusive", "drop it or drop --colo"),
        ("--colo --gres=shard:10", "the dispatcher assigns the shards"),
        ("--partition=colo --gres=gpu:1", "add --colo, or choose other nodes"),
        ("-w n1 --gres=gpu:1", "add --colo, or choose other nodes"),
    ],
)
def test_a_bad_request_is_refused_with_the_way_out(cluster, options, advice):
    done = cluster.run("sbatch", *options.split(), "--wrap", "true")
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert advice in done.stderr
    assert cluster.out("squeue", "-h") == ""


def test_the_wrapper_keeps_stdout_and_exit_status(cluster):
    def sbatch(*options):
        return cluster.run("sbatch", *SMALL.split(), *options, "--wrap", "exit 3")

    plain, parsable, waited, quiet = sbatch(), sbatch("--parsable"), sbatch("--wait"), sbatch("-Q")
    assert re.fullmatch(r"Submitted batch job \d+\n", plain.stdout)
    assert re.fullmatch(r"\d+\n", parsable.stdout)
    assert parsable.stderr.startswith(f"job {parsable.stdout.strip()} ")
    assert [done.returncode for done in (plain, parsable, waited, quiet)] == [0, 0, 3, 0]
    assert (quiet.stdout, quiet.stderr) == ("", "")


def test_a_busy_dispatcher_is_not_reported_as_down(cluster):
    dispatcher = cluster.daemon("dispatcher")
    dispatcher.suspend()
    try:
        job = cluster.submit(SMALL, "true")
    finally:
        dispatcher.resume()
    assert "the dispatcher is busy" in job.stderr
    assert "admin" not in job.stderr
    assert job.wait_ended() == "COMPLETED"


def test_a_job_is_correct_without_the_wrapper(cluster):
    real = "$(dirname $(command -v scontrol))/sbatch"
    done = cluster.run("sh", "-c", f"{real} --parsable {SMALL} --wrap 'sleep 300'")
    assert "squeue gives BeginTime as its reason" in done.stderr
    assert cluster.job(done.stdout.strip()).gpu()[0] in ("n1", "n2")


def test_every_form_of_gpu_request(cluster):
    forms = {
        "--gres=gpu": {},
        "--gres=gpu:a100:1 --partition=gpu": {"Partition": "gpu"},
        "--gpus=1 --cpus-per-gpu=3": {"NumCPUs": "3"},
        "-G a100:1 --mem-per-gpu=6G": {"MinMemoryNode": "6G"},
        "--gpus-per-node=1 -c 2 --gres-flags=enforce-binding": {"NumCPUs": "2"},
        "--gpus-per-task=1 -n 1 -c 2 --gpu-bind=closest": {"NumCPUs": "2"},
        "--gpus-per-socket=1 --sockets-per-node=1": {},
        "--gpus=1 --ntasks-per-gpu=2": {"NumTasks": "2"},
    }
    jobs = {
        form: cluster.submit(f"{SMALL} {form}", "srun printenv COLO_GPU_UUIDS; sleep 300")
        for form in forms
    }
    for form, job in jobs.items():
        assert re.fullmatch(r"shard:g\d:5", job.wait_running().field("JOB_GRES")), form
        assert {name: job.field(name) for name in forms[form]} == forms[form], form
        assert job.wait_log(r"(?m)^(GPU-|srun: error).*")[1] == "GPU-", form


def test_node_choices_are_honoured_or_explained(cluster):
    assert cluster.submit(f"{SMALL} -w n2", "sleep 300").gpu()[0] == "n2"
    assert cluster.submit(f"{SMALL} -x n2 -C a100", "sleep 300").gpu()[0] == "n1"


def test_a_job_is_bound_only_when_it_may_start(cluster):
    first = cluster.submit(f"{SMALL} --hold", "true")
    second = cluster.submit(f"{SMALL} --dependency=afterok:{first.id}", "true")
    later = cluster.submit(f"{SMALL} --begin=now+1hour", "true")
    hog = cluster.submit(f"{SMALL} -w n1 -c 32", "sleep 300").wait_running()
    starved = cluster.submit(f"{SMALL} -w n1", "true")
    for job, reason in ((first, "held"), (second, "depends"), (later, "begin"), (starved, "CPUs")):
        job.wait_reason(reason)
        assert job.field("TresPerNode") is None
    cluster.out("scontrol", "release", first.id)
    hog.cancel()
    assert [job.wait_ended() for job in (first, second, starved)] == ["COMPLETED"] * 3
    assert later.field("JobState") == "PENDING"


def test_an_array_keeps_its_limit(cluster):
    array = cluster.submit(f"{SMALL} --array=1-3%2", "sleep 300")
    tasks = [cluster.job(f"{array.id}_{task}") for task in (1, 2, 3)]
    assert tasks[0].gpu() == tasks[1].gpu()
    tasks[2].wait_reason("2 at a time")
    tasks[0].cancel()
    tasks[2].wait_running()


def test_a_parked_job_cannot_be_started_by_hand(cluster):
    job = cluster.submit(f"{SMALL} --hold", "true")
    for change in ("StartTime=now", "Gres=shard:g0:50", "ReqNodeList=n1"):
        done = cluster.run("scontrol", "update", f"JobId={job.id}", change)
        assert done.returncode, change
        assert "denied" in done.stderr, change
    assert job.field("EligibleTime") == "Unknown"
    cluster.out("scontrol", "update", f"JobId={job.id}", "JobName=renamed", "TimeLimit=5")


def test_a_parked_job_cannot_outgrow_the_pool(cluster):
    job = cluster.submit(f"{SMALL} --hold --array=1-4%1", "true")
    assert job.stderr.count("gives BeginTime as its reason") == 1
    for change in ("MinMemoryNode=300000", "NumCPUs=64", "Features=h100"):
        assert cluster.run("scontrol", "update", f"JobId={job.id}", change).returncode, change
    cluster.out("scontrol", "update", f"JobId={job.id}", "MinMemoryNode=900", "ArrayTaskThrottle=3")
    assert (job.field("MinMemoryNode"), job.field("ArrayTaskThrottle")) == ("900M", "3")


def test_what_slurm_refuses_is_refused_with_colo_too(cluster):
    forms = [
        "--gres=gpu:1 --partition=nowhere",
        "--gres=gpu:1 --mem=300G",
        "--gres=gpu:2 --mem-per-gpu=200G",
        "--gres=gpu:5",
        "--gres=gpu:h100:1",
        "--gres=gpu:1 --reservation=none",
        "--gres=gpu:1 -w n9",
        "--gres=gpu:1 -C h100",
        "--gpus=3 --gpus-per-node=2",
        "--gpus=1 --gpus-per-task=1 -n 2",
        "--gpus-per-socket=1",
    ]
    for form in forms:
        for colo in ("", SMALL):
            assert cluster.run("sbatch", *f"{colo} {form} --wrap=true".split()).returncode, form


def test_a_job_that_cannot_run_in_the_pool_runs_where_it_would_have(cluster):
    reservation = "ReservationName=far", "Nodes=n3", "StartTime=now+1day", "Duration=5"
    cluster.out("scontrol", "create", *reservation, f"Users={getpass.getuser()}")
    forms = {
        "-w n3": "no shared node is the node n3",
        "-x n[1-2]": "no shared node is outside n[1-2]",
        "--reservation=far": "no shared node is among the reserved n3",
        "-p gpu --gpu-freq=high": "jobs with --gpu-freq do not share",
    }
    try:
        for form, why in forms.items():
            job = cluster.submit(f"{SMALL} --gres=gpu:1 -t5 {form}", "true")
            assert f"{why}; this job is left to Slurm, on whole GPUs" in job.stderr
            assert not job.shares
        step = "--gres=gpu:1", "-wn3", "-t5", "printenv", "SLURM_GPUS_ON_NODE"
        assert cluster.out("srun", *SMALL.split(), *step) == "1\n"
    finally:
        cluster.drain()
        cluster.out("scontrol", "delete", "ReservationName=far")


def test_a_job_takes_a_whole_gpu_rather_than_wait_for_a_shared_one(cluster):
    for node in "n1", "n2":
        cluster.submit(f"--colo --gres=gpu:4 -w {node}", "sleep 300").wait_running()
    show = "printenv SLURMD_NODENAME SLURM_GPUS_ON_NODE"
    job = cluster.submit(
        "--colo -p gpu --gpus-per-task=a100:2 -n1 --mem-per-gpu=1G", f"srun {show}"
    )
    assert "its partition has whole GPUs free" in job.stderr
    assert (job.wait_ended(), job.log(), job.shares) == ("COMPLETED", "n3\n2\n", False)
    for command in f"srun --colo --gres=gpu:1 {show}", f"salloc --colo --gpus=1 srun {show}":
        assert cluster.out(*command.split()) == "n3\n1\n"


def test_a_shared_job_starts_past_ordinary_ones_that_wait_for_other_nodes(cluster):
    cluster.submit("--gres=gpu:4", "sleep 300").wait_running()
    blocked = cluster.submit("--gres=gpu:1", "true")
    job = cluster.submit(f"{SMALL} --nice=5", "sleep 300").wait_running()
    cluster.wait(lambda: job.field("Nice") == "5" and int(job.field("Priority")) < 2**31, "its own")
    assert (job.field("Partition"), blocked.field("JobState")) == ("gpu", "PENDING")


def test_a_jobs_arguments_key_its_history_and_show_nowhere(cluster):
    script = cluster.script("colo emulate train --util 10 --mem 2G --seconds 1")
    job = cluster.submit(f"--colo {script} --token hush")
    assert job.wait_ended() == "COMPLETED"
    assert "hush" not in job.field("AdminComment")
    (file,) = (e for e in cluster.folder.glob("state/arguments/*") if e.name in job.show())
    assert (file.read_text(), file.parent.stat().st_mode & 0o77) == ("--token hush", 0)
    cluster.wait(lambda: "--token hush" in cluster.out("colo", "history", "export"), "its run")


def test_a_job_with_a_deadline_runs(cluster):
    step = "srun --gres=gpu:1 printenv SLURM_GPUS_ON_NODE"
    job = cluster.submit(f"{SMALL} -pgpu --gres=gpu:a100:1 --deadline=now+1hour -t 5", step)
    assert job.wait_ended() == "COMPLETED", job.log()
    assert job.log() == "1\n"
    assert job.field("Deadline") != "N/A"


@pytest.mark.parametrize("options", ["-pgpu --gres=gpu:2 --gpu-bind=map_gpu:1,0"])
def test_a_job_with_its_own_gpu_map_runs_unshared(cluster, options):
    job = cluster.submit(f"--colo {options}", "sleep 300")
    assert "mask_gpu jobs do not share" in job.stderr
    assert job.gpu() == ("n3", "0-1")


@pytest.mark.parametrize("options", ["--gres=gpu:0", "--gres=none", "--gpus-per-node=0"])
def test_a_job_that_asks_for_no_gpu_gets_none(cluster, options):
    job = cluster.submit(f"--colo -pgpu {options}", "echo sees=$CUDA_VISIBLE_DEVICES.")
    assert (job.wait_ended(), job.log()) == ("COMPLETED", "sees=.\n")


@pytest.mark.parametrize(
    ("options", "command", "consent"),
    [
        ("", "true", False),
        ("--signal=B:USR1@60", "true", False),
        ("--requeue", "true", True),
        ("", "python -u -m submitit.core._submit folder", True),
        ("--no-requeue", "python -u -m submitit.core._submit folder", False),
    ],
)
def test_only_its_user_lets_a_job_be_restarted(cluster, options, command, consent):
    job = cluster.submit(f"--colo --hold {options}", command)
    assert read_request(job.field("AdminComment")).consent is consent


def test_a_first_run_empties_its_logs_and_a_later_one_keeps_them(cluster):
    files = [cluster.work / name for name in ("out", "err", "step", "kept")]
    for file in files:
        file.write_text("old\n")
    script = "echo out; echo err >&2; srun -o step echo step; [ -e again ] || sleep 300"
    job = cluster.submit(f"{SMALL} --requeue -o out -e err", script)
    cluster.submit(f"{SMALL} --requeue -o kept --open-mode=append", "echo new").wait_ended()
    cluster.wait(lambda: files[2].read_text() == "step\n", "its step")
    (cluster.work / "again").touch()
    cluster.out("scontrol", "requeue", job.id)
    job.wait_reason("it was requeued")
    cluster.out("colo", "restore")  # or it would wait out Slurm's two minutes
    assert job.wait_ended() == "COMPLETED"
    words = [re.findall(r"(?m)^\w+$", file.read_text()) for file in files]
    assert words == [["out", "out"], ["err", "err"], ["step"], ["old", "new"]]
