"""The frameworks' own CUDA builds over the stand-in driver, with and without the preload.

The CUDA runtime stops at a table that NVIDIA does not document, so what uses it gets only so far.
The driver must see the same calls up to there. What uses only the driver runs to its end.
"""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from preload.rig import HERE, Rig
from sandbox.emulator.rig import UUIDS
from sandbox.emulator.rig import Rig as Node

from slurm_colo.admin.selftest import framework_worker
from slurm_colo.admin.setup.preload import SOURCES, build_preload
from slurm_colo.sandbox.tools import PACKAGE, build_library

PROGRAMS = Path(__file__).with_name("frameworks")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The preload, and a stand-in driver that names each call that it gets."""
    folder = tmp_path_factory.mktemp("frameworks")
    (folder / "colo-preload.so").write_bytes(build_preload("cc"))
    sources = [PACKAGE / "sandbox/emulator/libcuda.c", HERE / "trace.c"]
    flags = "-pthread", "-finstrument-functions", "-Wl,-soname,libcuda.so.1,-Bsymbolic"
    build_library(folder / "libcuda.so.1", sources, *flags)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")  # Triton links with it
    return folder


def run(libraries, *arguments):
    """Its output and its calls without the preload and with it, and its refused allocations."""
    python, seen = Path(os.environ["COLO_TEST_REAL"], "frameworks/bin/python"), []
    with Node() as node, Rig(libraries, uuids=tuple(UUIDS)) as rig:
        rig.add_job(1)
        rig.registry._job_of = lambda _: 1
        env = node.env | rig.env | {"CUDA_VISIBLE_DEVICES": "0,1", "TRITON_LIBCUDA_PATH": libraries}
        env["TRITON_CACHE_DIR"] = libraries / "triton"
        for more in {"LD_PRELOAD": ""}, {"COLO_MEM_CAP_MIB": "8192"}:
            options = {"env": env | more, "input": "run\n", "text": True}
            done = subprocess.run([python, "-P", *arguments], capture_output=True, **options)
            lines = done.stderr.splitlines()
            calls = Counter(re.findall(r"^entered (cu[A-Za-z0-9]+)", done.stderr, re.M))
            print(
                done.stdout, *(line for line in lines if not line.startswith("entered")), sep="\n"
            )
            seen.append((done.returncode, done.stdout, calls))
        return *seen, rig.call(rig.registry.refusals, 1)


def assert_same_calls(plain, governed):
    """The preload may only add those that it lists as its own."""
    own = (SOURCES / "calls.h").read_text().partition("define CALLED")[2]
    assert plain["cuInit"], "it did not reach the driver"
    assert not plain - governed
    assert [name for name in governed - plain if f"{name}," not in own] in ([], ["cuInit"])
    print(f"{plain.total()} calls of {len(plain)} functions; ours add {dict(governed - plain)}")


@pytest.mark.parametrize("name", ["PyTorch", "JAX", "TensorFlow", "CuPy"])
def test_a_framework_gets_as_far_with_the_preload_as_without(libraries, name):
    plain, governed, _ = run(libraries, framework_worker.__file__, name)
    assert plain[:2] == governed[:2]
    assert_same_calls(plain[2], governed[2])


def test_tritons_kernel_is_compiled_loaded_and_launched(libraries):
    plain, governed, _ = run(libraries, PROGRAMS / "triton_kernel.py")
    assert plain[:2] == governed[:2] == (0, "launched\n")
    assert_same_calls(plain[2], governed[2])
    assert plain[2]["cuLaunchKernel"] == 50 and governed[2]["cuEventRecord"] > 0


def test_threads_on_two_gpus_run_to_their_end_and_are_capped(libraries):
    plain, governed, refusals = run(libraries, PROGRAMS / "two_gpus.py")
    assert plain[:2] == (0, "copied 4 of 4\n9 GiB: CUDA_SUCCESS\n")
    assert governed[:2] == (0, "copied 4 of 4\n9 GiB: CUDA_ERROR_OUT_OF_MEMORY\n")
    assert plain[2]["cuLaunchKernel"] == governed[2]["cuLaunchKernel"] == 6000
    assert (refusals.times, refusals.by_cap) == (1, True)
