"""gpu/cuda.py over a double of the driver's library, and its kernel in the real NVRTC."""

import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from importlib import metadata
from pathlib import Path

import pytest

from slurm_colo.admin.selftest.client import CUDA_WORKER, Client
from slurm_colo.gpu.cuda_kernel import PTX, kernel_image
from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.model import ColoError
from slurm_colo.sandbox.tools import build_library


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libcuda")
    source = Path(__file__).with_name("libcuda.c")
    build_library(folder / "libcuda.so.1", [source], "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1")
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@contextmanager
def client(env, **settings):
    settings = {f"DOUBLE_{name.upper()}": str(value) for name, value in settings.items()}
    with closing(Client(CUDA_WORKER, env | settings, os.geteuid(), time.monotonic() + 120)) as each:
        each.attach()
        yield each


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120])
def test_the_kernel_compiles_to_a_cubin(arch):
    image = kernel_image(arch, 13)
    assert image.startswith(b"\x7fELF") and b".text.work\0" in image


@pytest.mark.parametrize(("arch", "driver_major"), [(80, 12), (70, 13), (990, 99)])
def test_a_driver_or_gpu_that_nvrtc_does_not_suit_gets_ptx(arch, driver_major):
    assert kernel_image(arch, driver_major) == PTX


@pytest.mark.parametrize("arch", [80, 90])
def test_nvidias_assembler_takes_the_ptx(tmp_path, arch):
    [ptxas] = (f.locate() for f in metadata.files("nvidia-cuda-nvcc") if f.name == "ptxas")
    (tmp_path / "work.ptx").write_bytes(PTX)
    subprocess.run([ptxas, f"-arch=sm_{arch}", "work.ptx"], cwd=tmp_path, check=True)
    assert b".text.work\0" in (tmp_path / "elf.o").read_bytes()


def test_a_kernel_runs_without_the_bindings(env, tmp_path):
    (tmp_path / "cuda.py").write_text("raise ImportError")
    with client(env | {"PYTHONPATH": str(tmp_path)}) as gpu:
        assert gpu.ask("run", 2000, 5)[0] == pytest.approx(0.010)


def test_a_checkpoint_reaches_the_driver_if_that_has_the_call(env):
    with client(env) as gpu:
        gpu.ask("checkpoint", "Lock", 77)
        with pytest.raises(ColoError, match="has no cuCheckpointProcessRestore"):
            gpu.ask("checkpoint", "Restore", 77)


def test_every_call_reaches_the_driver_with_the_right_arguments(env):
    with client(env, mps=1) as gpu:
        uuid = "GPU-00112233-4455-6677-8899-aabbccddeeff"
        assert gpu.attachment == Attachment("libcuda double (emulated)", uuid, "13.0", 108, True)
        assert gpu.ask("run", 2000, 5)[0] == pytest.approx(0.010)
        gpu.ask("start", 3000, 100)
        assert gpu.ask("finish") == pytest.approx(0.300)
        assert gpu.ask("allocate", 1024) is True
        assert gpu.ask("allocate", 8192) is False
    assert gpu.process.returncode == 0


def test_a_driver_before_12_3_is_not_asked_about_mps(env):
    with client(env, version=12020) as gpu:
        assert (gpu.attachment.driver_cuda, gpu.attachment.mps) == ("12.2", None)


def test_work_that_did_not_run_is_noticed(env):
    with client(env, lost_blocks=1) as gpu, pytest.raises(ColoError, match="ran 2047 blocks of"):
        gpu.ask("run", 1, 1)


def test_an_error_names_the_call_and_the_next_step(env):
    expected = r"cuInit gave CUDA_ERROR_MPS_CONNECTION_FAILED \(805\); .*server.log"
    with pytest.raises(ColoError, match=expected), client(env, init_error=805):
        pass


def test_the_double_cannot_pass_the_probe(env):
    command = [sys.executable, "-m", "slurm_colo", "selftest", "--probe"]
    done = subprocess.run(command, env=env | {"DOUBLE_MPS": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "emulated" in done.stderr
