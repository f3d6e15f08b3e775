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
done = []  # for the results of threads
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


def use_gpu(number):
    context = make("cuDevicePrimaryCtxRetain", number)
    return call("cuCtxSetCurrent", context) or context


def on_each_mib(name, address, mib, last, stream=0):
    """One of the stand-in driver's kernels, on the first word of each MiB."""
    kernel = make("cuModuleGetFunction", make("cuModuleLoadData", b""), name)
    values = [*map(c_uint64, (address, mib, 2**18, last))]
    arguments = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    return cuda.cuLaunchKernel(c_uint64(kernel), *[1] * 6, 0, c_uint64(stream), arguments, None)


def stir(address, mib, value, stream=0):
    return on_each_mib(b"stir", address, mib, value, stream)


def end_capture(stream):
    graph = c_uint64()
    assert cuda.cuStreamEndCapture(c_uint64(stream), byref(graph)) == 0
    return make("cuGraphInstantiateWithFlags", graph.value, 0)


def checksum(address, mib):
    total, found = make("cuMemAlloc_v2", 4), ctypes.c_uint32()
    assert on_each_mib(b"checksum", address, mib, total) == 0
    assert call("cuMemcpyDtoH_v2", ctypes.addressof(found), total, 4) == 0
    return found.value


def spin(seconds):
    kernel = make("cuModuleGetFunction", make("cuModuleLoadData", b""), b"work")
    values = c_uint64(seconds * 10**6), c_uint64()
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    return cuda.cuLaunchKernel(c_uint64(kernel), 2048, *[1] * 5, 0, None, arguments, None)


def range_of(address):
    start, size = c_uint64(), c_size_t()
    cuda.cuMemGetAddressRange_v2(byref(start), byref(size), c_uint64(address))
    return start.value, size.value


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def export(address):
    handle = IpcHandle()
    assert cuda.cuIpcGetMemHandle(byref(handle), c_uint64(address)) == 0
    return bytes(handle)


def open_shared(handle):
    address = c_uint64()
    failed = cuda.cuIpcOpenMemHandle_v2(byref(address), IpcHandle.from_buffer_copy(handle), 1)
    return None if failed else address.value


signal.signal(signal.SIGUSR1, lambda *_: None)
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
