"""A job whose result lies in an emulated GPU's memory, so that a byte lost in a swap shows.

    stirrer.py train GIB STEPS [own]    prints steps=CHECKSUM; `own` makes memory that cannot move
    stirrer.py idle GIB SECONDS FILE    wakes now and then, and FILE exists while it does

Either fails if the GPU's checksum differs from the host's. It imports nothing of ours, so that it
starts quickly.
"""

import ctypes
import os
import random
import struct
import sys
import time
from ctypes import byref, c_uint64
from pathlib import Path

_PIECES = 4
_STRIDE_MIB = 64  # between the words that it uses
_STEP_S = 0.4
_IDLE_S = 4, 10
_DEVICE = 1


class Memory:
    def __init__(self, gib: int, *, own_handles: bool) -> None:
        library = Path(os.environ["COLO_EMULATOR"]).with_name("lib") / "cuda/libcuda.so.1"
        self._driver = ctypes.CDLL(str(library))
        self._call("cuInit", 0)
        self._make("cuDevicePrimaryCtxRetain", 0)
        module, size = self._make("cuModuleLoadData", b""), (gib << 30) // _PIECES
        self._kernels = {
            name: self._make("cuModuleGetFunction", module, name) for name in (b"stir", b"checksum")
        }
        self._pieces = [
            self._create(size) if own_handles else self._make("cuMemAlloc_v2", size)
            for _ in range(_PIECES)
        ]
        self._words, self._word = (size >> 20) // _STRIDE_MIB, 0
        self._total, self._expected = self._make("cuMemAlloc_v2", 4), 0

    def stir(self, value: int) -> int:
        """Gives the sum of all the checksums so far."""
        self._word = (31 * self._word + value) % 2**32
        self._expected = (self._expected + _PIECES * self._words * self._word) % 2**32
        for name, last in (b"stir", value), (b"checksum", self._total):
            for piece in self._pieces:
                values = [*map(c_uint64, (piece, self._words, _STRIDE_MIB << 18, last))]
                arguments = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
                self._call("cuLaunchKernel", self._kernels[name], *[1] * 6, 0, 0, arguments, 0)
        found = ctypes.c_uint32()
        self._call("cuMemcpyDtoH_v2", byref(found), self._total, 4)
        if found.value != self._expected:
            sys.exit(f"the GPU's checksum is {found.value}, not {self._expected}")
        return found.value

    def _create(self, size: int) -> int:
        handle = self._make("cuMemCreate", size, struct.pack("4i16x", 1, 0, _DEVICE, 0), 0)
        address = self._make("cuMemAddressReserve", size, 0, 0, 0)
        self._call("cuMemMap", address, size, 0, handle, 0)
        self._call("cuMemSetAccess", address, size, struct.pack("3i", _DEVICE, 0, 3), 1)
        return address

    def _make(self, function: str, *arguments: object) -> int:
        value = c_uint64()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        wide = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        if code := getattr(self._driver, function)(*wide):
            sys.exit("CUDA out of memory" if code == 2 else f"CUDA error {code} in {function}")


def train(memory: Memory, steps: int) -> None:
    for step in range(1, steps + 1):
        checksum = memory.stir(step)
        if "COLO_SOCKET" in os.environ:  # a twin need not stay to be interrupted
            time.sleep(_STEP_S)
    print(f"steps={checksum}")


def idle(memory: Memory, seconds: float, waking: Path) -> None:
    until_s = time.monotonic() + seconds
    memory.stir(1)
    while time.monotonic() < until_s:
        time.sleep(random.uniform(*_IDLE_S))
        waking.touch()
        memory.stir(1)
        waking.unlink(missing_ok=True)


if __name__ == "__main__":
    mode, gib, count, *rest = sys.argv[1:]
    made = Memory(int(gib), own_handles=rest == ["own"])
    if mode == "train":
        train(made, int(count))
    else:
        idle(made, int(count), Path(rest[0]))
