"""The real nvidia-ml-py, in its own process, against the emulator's library."""

import ast
import signal
import subprocess
from importlib.resources import files

import pytest
from sandbox.emulator.rig import UUIDS, wait_for

REPL = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from pynvml import *
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except NVMLError as error:
        print(repr(type(error).__name__), flush=True)
"""
FIRST_GPU = "nvmlInit() or bool(gpu := nvmlDeviceGetHandleByIndex(0))"


def build(folder, *flags):
    source = files("slurm_colo.sandbox.emulator") / "nvml.c"
    compiler = ["cc", "-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", *flags]
    subprocess.run([*compiler, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


def session(rig, library, **env):
    process = rig.python("-c", REPL, LD_LIBRARY_PATH=str(library), **env)

    def evaluate(expression):
        print(expression, file=process.stdin, flush=True)
        return ast.literal_eval(process.stdout.readline() or process.stderr.read())

    return evaluate


@pytest.fixture
def nvml(rig, library):
    evaluate = session(rig, library)
    assert evaluate(FIRST_GPU) is True
    return evaluate


@pytest.mark.parametrize("flags", [[], ["-nostdlib"]])
def test_an_idle_node(rig, tmp_path, flags):
    nvml = session(rig, build(tmp_path, *flags))
    answers = {
        FIRST_GPU: True,
        "nvmlSystemGetDriverVersion()": "580.0.0",
        "nvmlDeviceGetCount()": 2,
        "nvmlDeviceGetName(gpu)": "NVIDIA A100-SXM4-80GB (emulated)",
        "nvmlDeviceGetUUID(gpu)": UUIDS[0],
        f"nvmlDeviceGetMinorNumber(nvmlDeviceGetHandleByUUID({UUIDS[1]!r}))": 1,
        "nvmlDeviceGetHandleByUUID('GPU-0')": "NVMLError_NotFound",
        "nvmlDeviceGetHandleByIndex(2)": "NVMLError_InvalidArgument",
        "nvmlDeviceGetMemoryInfo(gpu).total": 80 << 30,
        "nvmlDeviceGetMemoryInfo(gpu, nvmlMemory_v2).free": 80 << 30,
        "nvmlDeviceGetUtilizationRates(gpu).gpu": 0,
        "nvmlDeviceGetComputeMode(gpu), nvmlDeviceGetMigMode(gpu)": (0, [0, 0]),
        "nvmlDeviceGetComputeRunningProcesses(gpu)": [],
        "nvmlDeviceGetProcessUtilization(gpu, 0)": "NVMLError_NotFound",
        "nvmlErrorString(NVML_ERROR_TIMEOUT)": "Timeout",
        "set(ThreadPoolExecutor(8).map(nvmlDeviceGetUUID, [gpu] * 200))": {UUIDS[0]},
        "nvmlShutdown() or nvmlDeviceGetName(gpu)": "NVMLError_Uninitialized",
    }
    assert {expression: nvml(expression) for expression in answers} == answers


def test_mps_hides_its_clients_behind_the_server(rig, nvml):
    plain = rig.job("train --mem 1G --seconds 999")
    rig.start_mps()
    client = rig.job("train --mem 2G --seconds 999")
    server_pid = int(rig.say("get_server_list"))
    activity = "{{s.pid for s in nvmlDeviceGetProcessUtilization(gpu, {})}}"
    wait_for(lambda: nvml(activity.format(0)) == {plain.pid, server_pid})
    assert nvml(activity.format("int(time.time() + 60) * 10**6")) == "NVMLError_NotFound"
    processes = "{{p.pid: p.usedGpuMemory >> 30 for p in nvmlDeviceGet{}RunningProcesses(gpu)}}"
    assert nvml(processes.format("Compute")) == {plain.pid: 1, server_pid: 0}
    assert nvml(processes.format("MPSCompute")) == {client.pid: 2}
    assert nvml("nvmlDeviceGetMemoryInfo(gpu).used") == 3 << 30
    wait_for(lambda: 0 < nvml("nvmlDeviceGetUtilizationRates(gpu).gpu") <= 100)


def test_a_silent_emulator_times_out_and_a_new_one_is_found(rig, nvml):
    rig.server.send_signal(signal.SIGSTOP)
    assert nvml("nvmlDeviceGetUUID(gpu)") == "NVMLError_Timeout"
    rig.server.kill()
    rig.server.wait()
    assert nvml("nvmlDeviceGetUUID(gpu)") == "NVMLError_GpuIsLost"
    rig.start_server()
    assert nvml("nvmlDeviceGetUUID(gpu)") == UUIDS[0]


def test_without_an_emulator_there_is_no_driver(rig, library):
    assert session(rig, library, SLURMD_NODENAME="n2")("nvmlInit()") == "NVMLError_DriverNotLoaded"


OURS = "bool(ours := __import__('slurm_colo.gpu.nvml').gpu.nvml.Nvml())"


def test_our_reader_hands_out_neither_the_drivers_reserve_nor_an_unfit_gpu(rig, library):
    rig.set_faults("reserve pascal-0 integrated-1")
    evaluate = session(rig, library)
    assert evaluate(OURS) is True
    assert evaluate("ours.devices[0].total_mib, ours.read(ours.devices[0]).memory_mib") == (
        81408,
        0,
    )
    old, integrated = evaluate("[device.unfit for device in ours.devices]")
    assert "A100-SXM4-80GB (emulated) is older than Volta" in old
    assert "A100-SXM4-80GB (emulated) is an integrated GPU" in integrated


def test_our_reader_lets_go_of_the_driver_and_remembers_a_gpu_lost_meanwhile(rig, library):
    evaluate = session(rig, library)
    assert evaluate(OURS) is True
    assert evaluate("ours.close() or nvmlDeviceGetCount()") == "NVMLError_Uninitialized"
    rig.set_faults("lost-0")
    lost, fine = evaluate("ours.open() or [ours.read(device).problem for device in ours.devices]")
    assert ("NVML cannot read it" in lost, fine) == (True, None)
