"""The CUDA driver, through cuda-bindings: one context and one kernel, for `colo selftest`.

Any call can hang, and a context lasts until exit, so use this only in a process of its own.
"""

import ctypes
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cuda.bindings import driver, nvrtc

from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.model import ColoError

# The grid fills any GPU and does not depend on the SMs on offer, so fewer SMs take longer.
_BLOCKS, _THREADS = 2048, 256
_SOURCE = b"""
extern "C" __global__ void work(unsigned rounds, unsigned *blocks_done) {
    float x = threadIdx.x;
    for (unsigned round = 0; round < rounds; round++) x = x * 0.999f + 0.5f;
    // x is never negative, but the compiler can't tell, so every thread keeps its loop.
    if (threadIdx.x == 0 || x < 0) atomicAdd(blocks_done, 1u);
}
"""
_NEXT_STEPS = {
    46: "check that the GPU's compute mode is Default, with nvidia-smi -q -d COMPUTE",
    100: "check CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*",
    803: "the driver's library and kernel module differ; check LD_LIBRARY_PATH, or reboot",
    805: "MPS could not start a server; see its control.log and server.log",
}


class _OutOfMemoryError(ColoError):
    pass


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    """Every binding returns its status, then its result if it has one."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # a library, or a function in it, is missing
        cause = str(error).partition("\n")[0]
        raise ColoError(
            f"{function.__name__} cannot be called ({cause}); check the driver with nvidia-smi, "
            "and that the cuda extra is installed"
        ) from error
    if code := int(status):
        next_step = f"; {_NEXT_STEPS[code]}" if code in _NEXT_STEPS else ""
        kind = _OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else ColoError
        raise kind(f"{function.__name__} gave {status.name} ({code}){next_step}")
    return results[0] if len(results) == 1 else results


def compile_kernel(arch: int, driver_cuda_major: int) -> bytes:
    """A cubin, which a driver older than NVRTC loads if their major versions match; PTX would not.

    Only a GPU newer than NVRTC gets PTX, and its driver is then newer too.
    """
    major, minor = _call(nvrtc.nvrtcVersion)
    older = [known for known in _call(nvrtc.nvrtcGetSupportedArchs) if known <= arch]
    if major > driver_cuda_major or not older:
        raise ColoError(
            f"NVRTC {major}.{minor} is too new for an sm_{arch} GPU whose driver has CUDA "
            f"{driver_cuda_major}; run `pip uninstall nvidia-cuda-nvrtc`, then "
            "`pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12`"
        )
    target, get_size, get_image = (
        (f"sm_{arch}", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if arch in older
        else (f"compute_{max(older)}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    program = _call(nvrtc.nvrtcCreateProgram, _SOURCE, b"work.cu", 0, [], [])
    _call(nvrtc.nvrtcCompileProgram, program, 1, [f"--gpu-architecture={target}".encode()])
    image = b" " * int(_call(get_size, program))  # the bindings write into it
    _call(get_image, program, image)
    _call(nvrtc.nvrtcDestroyProgram, program)
    return image


class Cuda:
    """A cuda_words.Gpu on the first visible GPU. Use it from one thread."""

    def __init__(self) -> None:
        _call(driver.cuInit, 0)
        self._version = _call(driver.cuDriverGetVersion)  # 12030 for 12.3
        self._device = _call(driver.cuDeviceGet, 0)
        _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, self._device))
        sleeping = int(driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC)  # by default a wait spins
        self._began, self._ended = (_call(driver.cuEventCreate, sleeping) for _ in range(2))
        self._stream = driver.CUstream(0)
        self._blocks_due = 0

    def attachment(self) -> Attachment:
        name = _call(driver.cuDeviceGetName, 256, self._device)
        return Attachment(
            model=name.partition(b"\0")[0].decode(errors="replace"),
            uuid=f"GPU-{uuid.UUID(bytes=_call(driver.cuDeviceGetUuid, self._device).bytes)}",
            driver_cuda=f"{self._version // 1000}.{self._version % 1000 // 10}",
            sms=self._attribute("MULTIPROCESSOR_COUNT"),
            mps=bool(self._attribute("MPS_ENABLED")) if self._version >= 12030 else None,
        )

    def allocate(self, mib: int) -> bool:
        try:
            _call(driver.cuMemAlloc, mib * 2**20)
        except _OutOfMemoryError:
            return False
        return True

    def start(self, rounds: int, kernels: int) -> None:
        kernel, counter = self._kernel, self._counter
        arguments = (rounds, int(counter)), (ctypes.c_uint, ctypes.c_void_p)
        shape = _BLOCKS, 1, 1, _THREADS, 1, 1
        _call(driver.cuEventRecord, self._began, self._stream)
        for _ in range(kernels):
            _call(driver.cuLaunchKernel, kernel, *shape, 0, self._stream, arguments, 0)
        _call(driver.cuEventRecord, self._ended, self._stream)
        self._blocks_due += kernels * _BLOCKS

    def finish(self) -> float:
        _call(driver.cuEventSynchronize, self._ended)
        done = ctypes.c_uint()
        _call(driver.cuMemcpyDtoH, ctypes.addressof(done), self._counter, ctypes.sizeof(done))
        if done.value != self._blocks_due % 2**32:
            raise ColoError(f"the GPU ran {done.value} blocks of the {self._blocks_due} launched")
        return float(_call(driver.cuEventElapsedTime, self._began, self._ended)) / 1000

    @cached_property
    def _kernel(self) -> Any:
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        image = compile_kernel(10 * major + minor, self._version // 1000)
        return _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, image), b"work")

    @cached_property
    def _counter(self) -> Any:
        counter = _call(driver.cuMemAlloc, 4)
        _call(driver.cuMemsetD32, counter, 0, 1)
        return counter

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._device))
