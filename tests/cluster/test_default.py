"""A partition whose jobs share unless they say --colo=no."""

import os

import pytest
from cluster.conftest import Cluster

from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import temporary_sandbox


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """n1 is the pool. Partition gpu, which shares, has it and n2. Partition other has n2."""
    with temporary_sandbox(1, 2, slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox:
        cluster = Cluster(sandbox, tmp_path_factory.mktemp("default"))
        toml, conf = cluster.folder / "etc/colo.toml", cluster.folder / "etc/slurm.conf"
        toml.write_text(toml.read_text().replace("[slurm]", '[slurm]\nshare_by_default = ["gpu"]'))
        conf.write_text(f"{conf.read_text()}PartitionName=other Nodes=n2\n")
        cluster.out("colo", "setup", "--apply")
        supervisor.end([cluster.daemon(name) for name in ("slurmctld", "slurmd-n1")], grace_s=30)
        sandbox.up()
        yield cluster
        cluster.drain()


@pytest.mark.parametrize("options", ["--gres=gpu:1", "-p gpu --gpus=2"])
def test_a_gpu_job_shares_without_asking(cluster, options):
    job = cluster.submit(options, "srun --gpus=1 printenv COLO_GPU_UUIDS")
    assert "--colo=no" in job.stderr
    assert (job.wait_ended(), job.field("Partition"), job.shares) == ("COMPLETED", "gpu", True)
    job.wait_log(r"(?m)^GPU-")


def test_it_sees_its_gpu_while_the_watcher_is_away(cluster):
    with cluster.without("watcher-n1"):
        cluster.submit("--gres=gpu:1", "echo has $SLURM_GPUS_ON_NODE").wait_log("has 1")


def test_a_launcher_hears_nothing(cluster):
    for options in ["--gres=gpu:1"], ["--colo"], ["--colo", "--gres=gpu:1", "-wn2"]:
        done = cluster.run("env", "-u", "COLO_NOTICES", "sbatch", *options, "--wrap=true")
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--gres=gpu:0",
        "--gres=gpu:1 --colo=no",
        "--gres=gpu:1 -p other",
        "--gres=gpu:1 -p gpu,other",
        "--gres=gpu:1 --exclusive",
        "--gres=gpu:1 --exclusive=user",
        "--gres=gpu:1 --gpu-freq=high",
        "--gres=gpu:1 --deadline=now+1day --time=5",
        "--gres=gpu:1 --nodelist=n2",
        "--gres=gpu:1 --exclude=n1",
        "--gres=gpu:1 --nodes=1-2",
        "--gres=gpu:2 --gpu-bind=map_gpu:0",
    ],
)
def test_any_other_job_is_ordinary_and_hears_nothing(cluster, options):
    job = cluster.submit(f"--hold {options}", "true")
    assert "colo" not in job.stderr
    assert job.field("AdminComment") is None
    job.cancel()


def test_the_command_line_overrides_a_scripts_options(cluster):
    script = cluster.script("#SBATCH --colo=infer --gres=gpu:1\n#SBATCH --colo-mem=4G\ntrue")
    job = cluster.submit(f"--colo=no {script}")
    assert (job.wait_ended(), job.shares, job.stderr) == ("COMPLETED", False, "")


def test_a_script_can_leave_and_a_job_can_still_ask(cluster):
    script = cluster.script("#SBATCH --colo=no --gres=gpu:1\ntrue")
    assert not cluster.submit(str(script)).shares
    assert cluster.submit(f"--colo {script}").shares


@pytest.mark.parametrize("command", ["srun", "srun --colo=no", "salloc srun"])
def test_interactive_jobs_get_whole_gpus(cluster, command):
    first, *rest = command.split()
    shown = cluster.out(first, "--gres=gpu:1", *rest, "printenv", "SLURMD_NODENAME")
    assert shown == "n2\n"


def test_what_slurm_would_refuse_is_refused_in_slurms_words(cluster):
    done = cluster.run("sbatch", "--gres=gpu:h100:1", "--wrap=true")
    assert done.returncode != 0
    assert "colo" not in done.stderr
