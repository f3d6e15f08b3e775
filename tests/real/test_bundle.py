"""The archive of `make gpu-bundle`, with no network and no checkout, on the emulated GPU."""

import json
import os
import platform
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from admin.selftest.conftest import machine, nvml_folder  # noqa: F401

from slurm_colo.sandbox.tools import build_libcuda

HERE = Path(__file__).parent
ARCHIVE = HERE.parents[1] / f"dist/colo-bundle-{platform.machine()}.tar.gz"
TRIAL_S = os.environ.get("COLO_TEST_TRIAL_S", "2")


@pytest.fixture
def node(machine):  # noqa: F811
    """Runs a command in a folder where the bundle is unpacked."""
    assert ARCHIVE.exists(), "run `make gpu-bundle` first"
    assert ARCHIVE.stat().st_size < 50 * 2**20
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    folder = machine.folder / "any folder"
    folder.mkdir()
    subprocess.run(["tar", "-xzf", ARCHIVE], cwd=folder, check=True)
    shutil.copy(HERE / "emulated_selftest.py", folder)
    build_libcuda(folder)
    env = {name: machine.env[name] for name in ("COLO_EMULATOR", "LD_LIBRARY_PATH")}
    env |= {"SLURMD_NODENAME": "n1", "PATH": f"{machine.folder}:{os.defpath}"}
    env["LD_LIBRARY_PATH"] += f":{folder}"

    def run(python, *argv, **more):
        options = {"cwd": folder, "env": env | {"PYTHON": str(python), **more}, "text": True}
        return subprocess.run(argv, capture_output=True, **options)

    run.folder = folder
    return run


def bare_python(version, folder):
    """An interpreter with nothing installed, which is not the checkout's."""
    command = ["sh", "-c", f'python{version} -m venv --without-pip "$0"', folder / "bare"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"python{version} is not on PATH")
    return folder / "bare/bin/python"


@pytest.mark.parametrize("kind", ["3.11", "3.12", "pytorch"])
def test_the_selftest_runs_from_the_bundle(node, programs, kind):
    python = programs / "python" if kind == "pytorch" else bare_python(kind, node.folder)
    refused = node(python, "colo-bundle/selftest")
    assert refused.returncode == 2 and "this GPU is emulated" in refused.stderr, refused.stderr

    began_s = time.monotonic()
    done = node(python, "colo-bundle/python", "emulated_selftest.py", TRIAL_S)
    print(f"\n{done.stdout}{done.stderr}emulated GPU, in {time.monotonic() - began_s:.0f} s")
    (report,) = node.folder.glob("colo-selftest-*.json")
    checks = {check["name"]: check for check in json.loads(report.read_text())["checks"]}
    for name in "kernels", "attach", "threads", "memory", "utilization", "termination":
        assert checks[name]["verdict"] == "pass"
    # Their verdicts depend on the machine's load.
    assert checks["slo"]["figures"]["auto_p99_ms"] >= 20
    if kind == "pytorch":
        assert checks["slo-pytorch"]["figures"]["uncontrolled_training_speed"] > 0
        assert checks["slo-pytorch"]["figures"]["auto_p99_ms"] > 0
    else:
        assert "has no PyTorch" in checks["slo-pytorch"]["reason"]


@pytest.mark.parametrize("has_mps", [False, True])
def test_the_headline_figures_come_with_no_compiler(node, machine, programs, has_mps):  # noqa: F811
    tools = node.folder / "tools"
    tools.mkdir()
    for name in "cat", "dirname", "env", "readlink", "tail", "uname":
        (tools / name).symlink_to(shutil.which(name))
    if has_mps:  # as in a container, where only nvidia-smi is on PATH
        shutil.copy(shutil.which("true"), machine.folder / "nvidia-smi")
        (tools / "nvidia-smi").symlink_to(machine.folder / "nvidia-smi")
    python, only = programs / "python", "--only=memory,job-memory,hold,cost,latency,frameworks"
    command = "colo-bundle/python", "emulated_selftest.py", TRIAL_S, only, "--report=r.json"
    done = node(python, *command, PATH=str(tools))
    table = node(python, "colo-bundle/selftest", "--table", "r.json").stdout
    print(f"\n{done.stdout}{done.stderr}{table}")
    checks = json.loads((node.folder / "r.json").read_text())["checks"]
    verdicts = {check["name"]: check["verdict"] for check in checks}
    assert (verdicts["job-memory"], verdicts["hold"]) == ("pass", "pass")
    assert verdicts["memory"] == ("pass" if has_mps else "not run")
    assert verdicts["frameworks"] == "not run"  # this PyTorch is built for the CPU
    unmeasured = [line for line in table.splitlines() if "not measured" in line]
    assert table.startswith("Emulated") and len(unmeasured) == (0 if has_mps else 4)


@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_the_larger_bundle_compiles_with_its_own_nvrtc(node, version):
    archive = str(ARCHIVE).replace(".tar.gz", "-nvrtc.tar.gz")
    subprocess.run(["tar", "-xzf", archive], cwd=node.folder, check=True)
    code = "from slurm_colo.gpu.cuda_kernel import *; print(kernel_image(90, 13)[1:4].decode())"
    done = node(bare_python(version, node.folder), "colo-bundle/python", "-c", code)
    assert done.stdout == "ELF\n", done.stderr


def test_without_a_python_it_says_what_to_do(node):
    done = node("no-such-python", "colo-bundle/selftest")
    assert done.returncode == 2 and "needs Python 3.11 or 3.12" in done.stderr
