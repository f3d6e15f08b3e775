"""Each launcher runs as its manual says, with only our options added. They run side by side."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster.conftest import Cluster

TRAIN = shlex.quote(str(Path(__file__).with_name("train.py")))
COLO = "--colo --colo-mem=4G --colo-util=10"
SHARED = r"opened emulated GPU .*attached to MPS.*memory limit 4 GiB"

SNAKEFILE = f'''
rule train:
    output: "snakemake.out"
    resources: gpu=1, mem_mb=2000, runtime=10, slurm_partition="gpu", slurm_extra="{COLO}"
    shell: """python {TRAIN} > {{output}} 2>&1"""
'''
SUBMITIT = """
import submitit

def width(features):
    import torch
    return len(torch.nn.Linear(4, features)(torch.ones(4)))

executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(gpus_per_node=1, timeout_min=10)
ours = {"colo": True, "colo-mem": "4G", "colo-util": 10}
executor.update_parameters(slurm_additional_parameters=ours)
jobs = executor.map_array(width, [2, 3])
print([job.result() for job in jobs], *(job.stderr() for job in jobs))
"""


def sbatch(gpus, launcher):
    return f"sbatch --wait -o job.out {gpus} {COLO} --wrap {shlex.quote(f'{launcher} {TRAIN}')}"


# The command, what its output must have, and how many processes must have shared a GPU.
LAUNCHES = {
    "torchrun": (sbatch("--gres=gpu:1", "srun torchrun --standalone"), "ranks=1 steps=5", 1),
    "torchrun-per-gpu": (
        sbatch("--gpus-per-node=2", "torchrun --standalone --nproc_per_node=$SLURM_GPUS_PER_NODE"),
        "ranks=2 steps=5",
        2,
    ),
    "accelerate": (sbatch("--gres=gpu:1", "accelerate launch"), "ranks=1 steps=5", 1),
    # It checks CUDA_VISIBLE_DEVICES against a count of devices, which on the CPU is LOCAL_SIZE.
    "deepspeed": (sbatch("--gres=gpu:2", "LOCAL_SIZE=2 deepspeed"), "ranks=2 steps=5", 2),
    "snakemake": (
        "snakemake --executor=slurm --jobs=1 --slurm-status-command=squeue "
        "--slurm-init-seconds-before-status-checks=5",
        "ranks=1 steps=5",
        1,
    ),
    "submitit": (f"python -c {shlex.quote(SUBMITIT)}", "[2, 3]", 2),
}


@pytest.fixture(scope="module")
def runs(request, sandbox, tmp_path_factory):
    def run(name, work):
        (work / "Snakefile").write_text(SNAKEFILE)
        done = sandbox.run("sh", "-c", LAUNCHES[name][0], cwd=work)
        logs = [file.read_text() for file in (*work.glob("*.out"), *work.rglob("slurm_logs/*/*"))]
        return done.returncode, "".join([done.stdout, done.stderr, *logs])

    chosen = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in chosen]
    with ThreadPoolExecutor(len(names)) as pool:
        yield {name: pool.submit(run, name, tmp_path_factory.mktemp(name)) for name in names}
        Cluster(sandbox, sandbox.folder).drain()


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_launcher_shares_its_gpus(runs, name):
    _, result, processes = LAUNCHES[name]
    status, output = runs[name].result()
    assert status == 0 and result in output, output
    assert len(re.findall(SHARED, output)) == processes, output
