"""Programs that we did not write, on real Slurm. They compute on the CPU. See scripts/test-real."""

import os
from pathlib import Path

import pytest
from cluster.conftest import cluster, pytest_runtest_makereport  # noqa: F401

from slurm_colo.sandbox.lifecycle import temporary_sandbox

HERE = Path(__file__).parent

if "COLO_TEST_REAL" not in os.environ:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def programs():
    """The folder of the programs' commands."""
    return Path(os.environ["COLO_TEST_REAL"], "programs/bin")


@pytest.fixture(scope="session")
def sandbox(programs):
    """The pool node n1 and the ordinary n2, with two GPUs each, and the programs on PATH."""
    with (
        temporary_sandbox(1, 2, slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PATH", str(programs), prepend=":")
        patch.setenv("PYTHONPATH", f"{HERE / 'driver'}:{HERE.parents[1]}")
        patch.setenv("PYTHONUNBUFFERED", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("LD_PRELOAD", f"{sandbox.folder}/lib/loopback.so")  # the host is "localhost"
        yield sandbox
