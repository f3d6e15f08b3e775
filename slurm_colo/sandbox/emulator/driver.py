"""A job's context through the driver API and the stand-in libcuda.c, which the preload governs."""

import ctypes
import os
import queue
import select
import threading
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from slurm_colo.model import format_size
from slurm_colo.sandbox.emulator import wire

_OUT_OF_MEMORY = 2
_SMS, _MPS_ENABLED, _ALL_SMS = 16, 133, 108
_CONTEXT_MIB = 512  # as in libcuda.c
_ROUNDS = 2048  # so that a block takes a microsecond


class DriverContext:
    """Has the methods of cuda.Context."""

    def __init__(self) -> None:
        self.pending, self._lacks_mib = 0, -_CONTEXT_MIB
        self._blocks: list[tuple[c_uint64, int]] = []  # each one's address and MiB
        # Not by the name libcuda.so.1, which could be a real driver.
        path = wire.node_socket().parent.with_name("lib") / "cuda/libcuda.so.1"
        try:
            self._driver = ctypes.CDLL(str(path))
        except OSError as error:
            raise wire.EmulatorError(f"{error}; start the sandbox again") from error
        self._module = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(c_void_p()), 0)
        self._call("cuModuleLoadData", byref(self._module), b"")
        self._kernels: dict[float, c_void_p] = {}
        self._recorded: queue.SimpleQueue[c_void_p] = queue.SimpleQueue()
        self._spare: list[c_void_p] = []
        self._ended, self._ending = os.pipe()  # a byte for each launch: 1 if it failed
        threading.Thread(target=self._follow, daemon=True).start()

    def __str__(self) -> str:
        identity, sms, mps, total = ctypes.create_string_buffer(16), c_int(), c_int(), c_size_t()
        self._call("cuDeviceGetUuid", identity, 0)
        self._call("cuDeviceGetAttribute", byref(sms), _SMS, 0)
        self._call("cuDeviceGetAttribute", byref(mps), _MPS_ENABLED, 0)
        self._call("cuDeviceTotalMem_v2", byref(total), 0)
        return (
            f"emulated GPU (GPU-{uuid.UUID(bytes=identity.raw)}) through the preload, "
            f"{'attached to MPS' if mps.value else 'without MPS'}, "
            f"{100 * sms.value / _ALL_SMS:.0f}% of threads, {format_size(total.value >> 20)} in all"
        )

    def fileno(self) -> int:
        return self._ended

    def allocate(self, mib: int) -> None:
        """The context counts towards the first MiB, so that a job is as large as without us.

        A negative size frees memory, the newest first.
        """
        self._lacks_mib += mib
        while self._lacks_mib < 0 and self._blocks:
            address, freed_mib = self._blocks.pop()
            self._call("cuMemFree_v2", address)
            self._lacks_mib += freed_mib
        if self._lacks_mib > 0:
            address, mib, self._lacks_mib = c_uint64(), self._lacks_mib, 0
            self._call("cuMemAlloc_v2", byref(address), c_size_t(mib << 20))
            self._blocks.append((address, mib))

    def launch(self, work_s: float, width: float) -> None:
        if width not in self._kernels:
            kernel = self._kernels[width] = c_void_p()
            self._call("cuModuleGetFunction", byref(kernel), self._module, b"width_%g" % width)
        values = c_uint(_ROUNDS), c_uint64(0)
        arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
        shape = c_uint(min(max(round(work_s * 1e6), 1), 2**32 - 1)), 1, 1, 256, 1, 1
        self._call("cuLaunchKernel", self._kernels[width], *shape, 0, None, arguments, None)
        event = self._spare.pop() if self._spare else c_void_p()
        if not event:
            self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecord", event, None)
        self._recorded.put(event)
        self.pending += 1

    def collect(self, timeout_s: float) -> int:
        if not select.select([self._ended], [], [], timeout_s)[0]:
            return 0
        outcomes = os.read(self._ended, 1 << 16)
        self.pending -= outcomes.count(0)
        if any(outcomes):
            self._call("cuCtxSynchronize")  # raises the reason
        return len(outcomes)

    def close(self) -> None:
        """The context ends with the process."""

    def _follow(self) -> None:
        while event := self._recorded.get():
            failed = bool(self._driver.cuEventSynchronize(event))
            self._spare.append(event)
            os.write(self._ending, bytes([failed]))

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._driver, function)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(code, byref(text))
            reason = (text.value or b"").decode()
            if code == _OUT_OF_MEMORY and not reason:  # the preload has refused it
                reason = (
                    "CUDA out of memory: the job is at its limit; allocate less, or ask for more"
                )
            raise wire.EmulatorError(reason or f"CUDA error {code} in {function}")
