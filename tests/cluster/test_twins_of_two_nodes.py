"""As test_twins.py, on a cluster that has two ordinary nodes too."""

import os

import pytest
from cluster.test_twins import compare, compare_interactive, see  # noqa: F401

from slurm_colo.sandbox.lifecycle import temporary_sandbox
from slurm_colo.sandbox.site import Site


class FourNodes(Site):
    nodes = "n1", "n2", "n3", "n4"


@pytest.fixture(scope="module")
def sandbox():
    with temporary_sandbox(slurm=os.environ.get("COLO_TEST_SLURM"), site=FourNodes) as sandbox:
        yield sandbox


def test_jobs(cluster, see):  # noqa: F811
    forms = [
        "-N2 --gres=gpu:2",
        "-N2 --gpus-per-node=2 --cpus-per-gpu=2 --mem-per-gpu=1G",
        "-N2 --gpus-per-task=1 --ntasks-per-node=2",
    ]
    compare(cluster, forms, cluster.script(f"{see} batch; srun {see} step; echo result $?"))


def test_steps(cluster, see):  # noqa: F811
    forms = "--gpus=2", "-n2 --gres=gpu:1", "-n4 --gpus-per-task=1", "-N1 -n1 --gpus=2"
    steps = [f"srun {form} {see} {form.replace(' ', '')} && echo result" for form in forms]
    compare(cluster, ["-N2 --gres=gpu:2 --ntasks-per-node=2"], cluster.script("\n".join(steps)))


def test_interactive_jobs(cluster, see):  # noqa: F811
    forms = "srun @ -N2 --gres=gpu:2", "srun @ -N2 --gpus=2", "salloc @ -N2 --gpus-per-node=2 srun"
    compare_interactive(cluster, [f"{form} {see} task" for form in forms])
