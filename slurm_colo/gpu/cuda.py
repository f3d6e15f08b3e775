"""The CUDA driver, with nothing else installed: one context and one kernel, for `colo selftest`.

Any call can hang, and a context lasts until exit, so use this only in a process of its own.
"""

import ctypes
import random
import uuid
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p, pointer
from functools import cached_property, partial

from slurm_colo.gpu.cuda_kernel import kernel_image
from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.model import ColoError

# The grid fills any GPU and does not depend on the SMs on offer, so fewer SMs take longer.
_BLOCKS, _THREADS = 2048, 256

# From cuda.h.
_SMS, _MAJOR, _MINOR, _MPS_ENABLED = 16, 75, 76, 133
_BLOCKING_SYNC = 1  # by default a wait spins
_OUT_OF_MEMORY = 2
_CHECKPOINT_ARGUMENTS_BYTES = 64

_NEXT_STEPS = {
    46: "check that the GPU's compute mode is Default, with nvidia-smi -q -d COMPUTE",
    100: "check CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*",
    221: "install the driver's libnvidia-ptxjitcompiler, or the cuda extra",
    803: "the driver's library and kernel module differ; check LD_LIBRARY_PATH, or reboot",
    805: "MPS could not start a server; see its control.log and server.log",
}


class _OutOfMemoryError(ColoError):
    pass


class Cuda:
    """A cuda_types.Gpu on one of the visible GPUs. Use only the newest, and from one thread."""

    def __init__(self, ordinal: int = 0) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise ColoError(
                f"the CUDA driver cannot be loaded ({error}); check it with nvidia-smi"
            ) from error
        version, self._device, self._context = c_int(), c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDriverGetVersion", byref(version))
        self._version = version.value  # 12030 for 12.3
        self._call("cuDeviceGet", byref(self._device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._call("cuCtxSetCurrent", self._context)
        self._began, self._ended = c_void_p(), c_void_p()
        for event in self._began, self._ended:
            self._call("cuEventCreate", byref(event), _BLOCKING_SYNC)
        self._blocks_due = 0

    def attachment(self) -> Attachment:
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        self._call("cuDeviceGetName", name, len(name), self._device)
        self._call("cuDeviceGetUuid", identity, self._device)
        return Attachment(
            model=name.value.decode(errors="replace"),
            uuid=f"GPU-{uuid.UUID(bytes=identity.raw)}",
            driver_cuda=f"{self._version // 1000}.{self._version % 1000 // 10}",
            sms=self._attribute(_SMS),
            mps=bool(self._attribute(_MPS_ENABLED)) if self._version >= 12030 else None,
        )

    def allocate(self, mib: int) -> bool:
        try:
            self._allocate(mib * 2**20)
        except _OutOfMemoryError:
            return False
        return True

    def create(self, mib: int) -> bool:
        # A CUmemAllocationProp: pinned, with no handle to export, on this device.
        where = (c_int * 8)(1, 0, 1, self._device.value)
        try:
            self._call("cuMemCreate", byref(c_uint64()), c_size_t(mib << 20), where, c_uint64(0))
        except _OutOfMemoryError:
            return False
        return True

    def memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value >> 20, total.value >> 20

    def start(self, rounds: int, kernels: int) -> None:
        launch = self._launcher(rounds, self._counter)
        self._call("cuEventRecord", self._began, None)
        for _ in range(kernels):
            launch(None)
        self._call("cuEventRecord", self._ended, None)
        self._blocks_due += kernels * _BLOCKS

    def _launcher(self, rounds: int, counter: c_uint64) -> Callable[[c_void_p | None], None]:
        """It takes a stream."""
        kernel, values = self._kernel, (c_uint(rounds), counter)
        arguments = (c_void_p * len(values))(*(ctypes.cast(pointer(v), c_void_p) for v in values))
        shape = _BLOCKS, 1, 1, _THREADS, 1, 1
        launch = partial(self._call, "cuLaunchKernel", kernel, *shape, 0)
        return lambda stream: launch(stream, arguments, None)

    def peer(self) -> "Cuda | None":
        """The second visible GPU, with access to this one's memory, if it can have that."""
        other, can = Cuda(1), c_int()
        self._call("cuDeviceCanAccessPeer", byref(can), other._device, self._device)
        if can.value:
            self._call("cuCtxEnablePeerAccess", self._context, 0)
        return other if can.value else None

    def finish(self) -> float:
        done, took_ms = c_uint(), c_float()
        self._call("cuEventSynchronize", self._ended)
        self._call("cuMemcpyDtoH_v2", byref(done), self._counter, c_size_t(ctypes.sizeof(done)))
        if done.value != self._blocks_due % 2**32:
            raise ColoError(f"the GPU ran {done.value} blocks of the {self._blocks_due} launched")
        self._call("cuEventElapsedTime", byref(took_ms), self._began, self._ended)
        return took_ms.value / 1000

    def checkpoint(self, step: str, pid: int) -> None:
        defaults = ctypes.create_string_buffer(_CHECKPOINT_ARGUMENTS_BYTES)
        self._call(f"cuCheckpointProcess{step}", pid, defaults)

    @cached_property
    def _kernel(self) -> c_void_p:
        arch = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        module, kernel = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), kernel_image(arch, self._version // 1000))
        self._call("cuModuleGetFunction", byref(kernel), module, b"work")
        return kernel

    @cached_property
    def _counter(self) -> c_uint64:
        counter = self._allocate(ctypes.sizeof(c_uint))
        self._call("cuMemsetD32_v2", counter, 0, c_size_t(1))
        return counter

    def _allocate(self, size_bytes: int) -> c_uint64:
        pointer = c_uint64()
        self._call("cuMemAlloc_v2", byref(pointer), c_size_t(size_bytes))
        return pointer

    def _attribute(self, number: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        """A Python int is passed as a C int, so a wider argument needs its type."""
        if not hasattr(self._driver, function):
            raise ColoError(f"this driver has no {function}")
        if code := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(code, byref(name))
            next_step = f"; {_NEXT_STEPS[code]}" if code in _NEXT_STEPS else ""
            kind = _OutOfMemoryError if code == _OUT_OF_MEMORY else ColoError
            raise kind(f"{function} gave {(name.value or b'error').decode()} ({code}){next_step}")


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class Marked:
    """An allocation with known contents, which go on being checked while it is swapped."""

    _STRIDE, _MARK = 2**21, 4096

    def __init__(self, cuda: Cuda, mib: int, handle: bytes | None = None) -> None:
        """With a handle, it is another process's."""
        self._start = c_uint64()
        offsets = range(self._MARK, mib << 20, self._STRIDE)
        self._marks = {at: random.Random(at).randbytes(self._MARK) for at in offsets}
        if handle:
            opened = _IpcHandle.from_buffer_copy(handle)
            cuda._call("cuIpcOpenMemHandle_v2", byref(self._start), opened, 1)
        else:
            self._start = cuda._allocate(mib << 20)
            for at, mark in self._marks.items():
                address = c_uint64(self._start.value + at)
                cuda._call("cuMemcpyHtoD_v2", address, mark, c_size_t(len(mark)))
            cuda._call("cuCtxSynchronize")
        self.use_from(cuda)

    def use_from(self, cuda: Cuda) -> None:
        """It captures a graph there, which `verify` replays wherever the memory lies by then."""
        self._cuda, self._launch = cuda, cuda._launcher(1, self._start)
        stream, graph, self._graph = c_void_p(), c_void_p(), c_void_p()
        cuda._call("cuStreamCreate", byref(stream), 0)  # the default one cannot be captured
        cuda._call("cuStreamBeginCapture_v2", stream, 0)
        self._launch(stream)
        cuda._call("cuStreamEndCapture", stream, byref(graph))
        cuda._call("cuGraphInstantiateWithFlags", byref(self._graph), graph, c_uint64(0))

    def export(self) -> bytes:
        handle = _IpcHandle()
        self._cuda._call("cuIpcGetMemHandle", byref(handle), self._start)
        return bytes(handle)

    def verify(self) -> None:
        """Reads it back, and has a kernel and the graph count their blocks there with atomics."""
        if any(self._read(at, len(mark)) != mark for at, mark in self._marks.items()):
            raise ColoError("the memory's contents have changed")
        replay = partial(self._cuda._call, "cuGraphLaunch", self._graph)
        for what, run in ("kernel", self._launch), ("graph", replay):
            before = int.from_bytes(self._read(0, 4), "little")
            run(None)
            if (int.from_bytes(self._read(0, 4), "little") - before) % 2**32 != _BLOCKS:
                raise ColoError(f"a {what}'s atomic additions were lost")

    def _read(self, offset: int, size: int) -> bytes:
        found, address = ctypes.create_string_buffer(size), c_uint64(self._start.value + offset)
        self._cuda._call("cuMemcpyDtoH_v2", found, address, c_size_t(size))
        return found.raw
