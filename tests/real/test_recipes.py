"""Real programs end with the same results as without --colo, though sharing interrupts them.

Each runs as a borrower on n1, beside an owner. They compute on the CPU.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from slurm_colo.sandbox.lifecycle import temporary_sandbox

RECIPES = Path(__file__).with_name("recipes")
TRAIN = "colo emulate train --util 2 --mem {}G --seconds 900"
SNAKEFILE = """
rule all:
    input: "fitted"
    shell: "cat {{input}} >result.out"

rule fit:
    output: "fitted"
    resources: gpu=1, mem_mb=2000, runtime=10, slurm_partition="gpu", slurm_extra="{options}"
    shell: "python {recipes}/common.py > {{output}}"

localrules: all
"""
SBATCH = "sbatch --wait --requeue -G 1 -o result.out {options} "
COMMANDS = {
    "optuna": SBATCH + "--wrap 'python {recipes}/sweep.py 2>&1 | tee sweep.log; echo over'",
    "lightning": SBATCH + "--signal=USR1@90 --wrap 'srun python {recipes}/lit.py'",
    "submitit": "python {recipes}/submit.py $(echo {options} | sed 's/--//g') >result.out",
    "snakemake": "snakemake --executor=slurm --jobs=1 --slurm-requeue "
    "--slurm-status-command=squeue --slurm-init-seconds-before-status-checks=5",
}


@pytest.fixture(scope="module")
def sandbox(sandbox):
    with temporary_sandbox(1, 1, slurm=os.environ.get("COLO_TEST_SLURM")) as own:
        yield own


def start(cluster, name, folder, options, gib):
    folder.mkdir(exist_ok=True)
    words = {"recipes": RECIPES, "options": options}
    (folder / "Snakefile").write_text(SNAKEFILE.format(**words))
    command = cluster.sandbox.command("sh", "-c", COMMANDS[name].format(**words))
    path = f"{os.environ['PYTHONPATH']}:{RECIPES}"
    env = os.environ | {"EMULATED_GIB": str(gib), "PYTHONPATH": path}
    return subprocess.Popen(command, cwd=folder, env=env)


def result(process, folder):
    assert process.wait(600) == 0
    return re.findall("result=.*", (folder / "result.out").read_text())


@pytest.mark.parametrize(
    "name, gib",
    [*((name, 40) for name in COMMANDS), *((name, 78) for name in COMMANDS if name != "submitit")],
    ids=lambda value: {40: "evicted", 78: "out-of-memory"}.get(value, value),
)
def test_a_borrower_that_is_requeued_ends_as_its_twin_does(cluster, name, gib):
    alone, shared = cluster.work / "alone", cluster.work / "shared"
    grows = f"{TRAIN.format(3)} & until [ -e grow ]; do sleep 0.2; done; {TRAIN.format(36)}"
    owner = cluster.submit(
        f"--colo --requeue --colo-util=5 --colo-profile={name}{gib} -w n1", grows
    )
    expected = result(start(cluster, name, alone, "--nodelist=n2", gib), alone)
    shared.mkdir()
    (shared / "hold").touch()
    size = "--colo-mem=41G" if gib == 40 else f"--colo-profile=unknown-{name}"
    options = f"--colo --colo-util=5 --nodelist=n1 {size}"
    process = start(cluster, name, shared, options, gib)

    def others():
        return set(cluster.out("squeue", "-h", "-o", "%i").split()) - {owner.id}

    job = cluster.job(*cluster.wait(others, "its job"))
    if gib == 40:
        cluster.wait(lambda: job.status().get("memory_mib"), "it to train", 300)
        (cluster.work / "grow").touch()
    cluster.wait(lambda: job.field("Restarts") == "1", "it to be requeued", 300)
    job.wait_state("PENDING")
    (shared / "hold").unlink()
    owner.cancel()
    assert result(process, shared) == expected != []


def test_the_trainers_dependant_gets_the_finished_model_after_a_lease(cluster):
    train = f"PYTHONPATH=$PYTHONPATH:{RECIPES} exec python {RECIPES}/hugging.py"
    alone = cluster.submit("--gres=gpu:1 -w n2", f"mkdir alone; cd alone; {train}")
    (cluster.work / "hold").touch()
    whole = "--colo --colo-mem=70G --colo-util=100 -w n1"
    job = cluster.submit(f"{whole} --colo-lease=5s --signal=B:USR1@60 --time=1-0", train)
    after = cluster.submit(f"-d afterok:{job.id}", "cp model published")
    cluster.wait(lambda: job.status().get("memory_mib"), "it to train", 300)
    assert cluster.submit(f"{whole} --time=1", "rm hold").wait_ended() == "COMPLETED"
    cluster.wait(lambda: after.field("JobState") == "COMPLETED", "its dependant", 300)
    assert (alone.wait_ended(), job.field("Restarts")) == ("COMPLETED", "1")
    assert (cluster.work / "published").read_text() == (cluster.work / "alone/model").read_text()


def test_a_notebook_shares_a_gpu_and_computes_what_it_does_alone(cluster):
    source = f"import sys;sys.path.append({str(RECIPES)!r})\nimport common; print(common.fit(0.01))"
    cell = {"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "id": "fit"}
    notebook = {"cells": [cell | {"execution_count": None}], "metadata": {}}
    (cluster.work / "fit.ipynb").write_text(
        json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5})
    )
    light = "--colo --colo-mem=16G --colo-util=10 -w n1"
    cluster.submit(light, TRAIN.format(3)).wait_log("training on")
    run = "jupyter nbconvert --execute --to=markdown --no-input --stdout fit.ipynb"
    alone, shared = (cluster.out("srun", "-G1", *f"{o} {run}".split()) for o in ("-w n2", light))
    assert re.findall(r"\d\.\d{6,}", shared) == re.findall(r"\d\.\d{6,}", alone) != []
