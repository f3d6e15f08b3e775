"""A CUDA program that evaluates each line of its stdin, and prints the result."""

import ctypes
import os
import signal
import struct
import sys
import threading
from ctypes import byref, c_size_t, c_uint64

cuda = ctypes.CDLL("libcuda.so.1")
GIB = 2**30
KERNEL, COLLECTIVE = b"gemm", b"ncclDevKernel_AllReduce"


def launch(count=1, function=KERNEL, stream=None):
    shape = 1, 1, 1, 32, 1, 1
    return max(cuda.cuLaunchKernel(function, *shape, 0, stream, None, None) for _ in range(count))


def wait(stream=None):
    return cuda.cuStreamWaitEvent(stream, None, 0)


def make(function, *arguments):
    """The value that it made, or None if memory ran out."""
    value = c_uint64()
    wide = [c_size_t(each) if isinstance(each, int) else each for each in arguments]
    result = getattr(cuda, function)(byref(value), *wide)
    assert result in (0, 2)
    return None if result else value.value


def call(function, *arguments):
    return getattr(cuda, function)(*map(c_uint64, arguments))


def allocate(gib):
    return make("cuMemAlloc_v2", int(gib * GIB))


def create(gib, location=1, number=0):
    return make("cuMemCreate", gib * GIB, struct.pack("4i", 1, 0, location, number), 0)


def sizes():
    """In GiB: free, total, and the total by the other call."""
    free, total, other = c_size_t(), c_size_t(), c_size_t()
    cuda.cuMemGetInfo_v2(byref(free), byref(total))
    cuda.cuDeviceTotalMem_v2(byref(other), 0)
    return free.value / GIB, total.value / GIB, other.value / GIB


def new_kernels(count):
    """Each has a grid of its own, and so is to be timed."""
    for x in range(1, count + 1):
        cuda.cuLaunchKernel(KERNEL, x, 1, 1, 32, 1, 1, 0, None, None, None)


def in_thread(work):
    threading.Thread(target=work, daemon=True).start()


def pool_at(*location):
    return make("cuMemPoolCreate", struct.pack("4i", 1, 0, *location))


def from_pool(gib, pool):
    return make("cuMemAllocFromPoolAsync_ptsz", gib * GIB, pool, 0)


def in_child(work):
    if not (pid := os.fork()):
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


signal.signal(signal.SIGUSR1, lambda *_: None)
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
