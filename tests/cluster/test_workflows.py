"""Interactive jobs, steps, and the tools that call sbatch."""

import re
import sys

import pytest

SMALL = "--colo --colo-mem=4G --colo-util=10"
PROBE = "printenv CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


@pytest.mark.parametrize(
    "command",
    [
        f"srun {SMALL} --gres=gpu:1 {PROBE}",
        f"srun {SMALL} --gpus=a100:1 -c 2 --mem=2G {PROBE}",
        f"salloc {SMALL} --gpus=1 --cpus-per-gpu=2 --mem-per-gpu=2G srun {PROBE}",
        f"salloc {SMALL} --gpus=1 srun {PROBE}",
        f"salloc {SMALL} --gres=gpu:1 srun --gres=gpu:1 {PROBE}",
    ],
)
def test_srun_and_salloc(cluster, command):
    assert cluster.out(*command.split()) == "0=4096MB\n"


def test_srun_says_what_becomes_of_options_per_gpu(cluster):
    step = "srun", "--gpus=1", "--mem-per-gpu=2G"
    alone = cluster.run(*step, *SMALL.split(), "printenv", "SLURM_JOB_PARTITION")
    assert (alone.stdout, "do not share" in alone.stderr) == ("gpu\n", True)
    inside = cluster.run("salloc", *SMALL.split(), *step, "true")
    assert inside.returncode
    assert "cannot take --mem-per-gpu; write --mem" in inside.stderr


def test_the_sites_rules_see_sruns_request_as_it_was_written(cluster):
    entry = cluster.folder / "etc/job_submit.lua"
    original = entry.read_text()
    rule = """(job)
        if not (job.tres_per_node or ""):find("gpu:a100:1$") then return slurm.ERROR end"""

    def install(text, returncode):
        def in_force():  # slurmctld goes by the file's time, in whole seconds
            entry.write_text(text)
            return cluster.run("sbatch", "--test-only", "--wrap=true").returncode == returncode

        cluster.wait(in_force, "slurmctld to read the rules")

    try:
        install(original.replace("(_job, _partitions, _uid)", rule, 1), 1)
        command = f"srun {SMALL} --gres=gpu:a100:1 {PROBE}"
        assert cluster.out(*command.split()) == "0=4096MB\n"
    finally:
        install(original, 0)


def test_steps_may_repeat_the_gpu_request(cluster):
    requests = ["--gres=gpu:1", "--gres=gpu:a100:1", "--gpus=1", "--gpus-per-task=1 -n1"]
    requests.append("--gpu-bind=none")
    steps = "; ".join(f"srun {request} {PROBE}" for request in requests)
    job = cluster.submit(f"{SMALL} --gres=gpu:1", steps)
    assert job.wait_ended() == "COMPLETED"
    assert job.log() == "0=4096MB\n" * len(requests)


def test_other_gres_stay_with_the_job(cluster, reconfigure):
    def add_scratch(conf):
        conf = re.sub(r"(?m)^GresTypes=", "GresTypes=scratch,", conf)
        return re.sub(r"(?m)^(NodeName=n1 .*Gres=)", r"\1scratch:5,", conf)

    reconfigure(edit=add_scratch)
    job = cluster.submit(f"{SMALL} --gres=scratch:2,gpu:1", f"srun {PROBE}; sleep 300")
    job.wait_log("0=4096MB")
    assert re.fullmatch(r"scratch:2,shard:g\d:5", job.field("JOB_GRES"))


def test_a_script_on_stdin_with_its_options_inside(cluster):
    script = cluster.script(f"#SBATCH {SMALL}\n#SBATCH --gres=gpu:1 -L widget\n{PROBE}")
    for source in ("", "/dev/stdin"):
        done = cluster.run("sh", "-c", f"cat {script} | sbatch --parsable --wait {source}")
        assert done.stderr.startswith("job ")
        assert cluster.job(done.stdout.strip()).log() == "0=4096MB\n"


def test_test_only_submits_nothing_and_explains_its_date(cluster):
    done = cluster.run("sbatch", *SMALL.split(), "--test-only", "--wrap", "true")
    assert done.returncode == 0
    assert "starts once it is placed" in done.stderr
    assert cluster.out("squeue", "-h") == ""


def test_a_heterogeneous_job_runs_unshared(cluster):
    job = cluster.submit(f"{SMALL} -pgpu --gres=gpu:1 : --colo --gres=gpu:1", "true")
    assert "heterogeneous jobs do not share" in job.stderr
    assert not job.shares


def test_submitit(cluster):
    program = """
import os, submitit
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(
    gpus_per_node=1, time=5, additional_parameters={"colo": True, "colo-mem": "4G"}
)
jobs = executor.map_array(lambda n: (n * n, os.environ["COLO_MEM_MIB"]), [2, 3])
print([job.result() for job in jobs])
"""
    assert cluster.out(sys.executable, "-c", program).endswith("[(4, '4096'), (9, '4096')]\n")


def test_dask_jobqueue(cluster):
    program = """
import os
from dask.distributed import Client
from dask_jobqueue import SLURMCluster
with SLURMCluster(
    cores=1, memory="2GB", nanny=False, worker_extra_args=["--host=127.0.0.1", "--no-dashboard"],
    job_extra_directives=["--colo", "--colo-mem=4G", "--gres=gpu:1"],
    scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
) as slurm, Client(slurm) as client:
    slurm.scale(jobs=1)
    print(client.submit(lambda: os.environ["COLO_MEM_MIB"]).result())
"""
    assert cluster.out(sys.executable, "-c", program) == "4096\n"
