"""Four threads fill the queues of two GPUs, through NVIDIA's bindings and CuPy's kernel loader."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
from cuda.bindings import driver

SOURCE = 'extern "C" __global__ void nothing() {}'


def call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, (function, status)
    return results[0] if results else None


def work(number):
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, number % 2))
    kernel = cupy.cuda.driver.moduleGetFunction(cupy.cuda.driver.moduleLoadData(IMAGE), "nothing")
    sent, received = np.full(1000, number), np.full(1000, -1)
    address = call(driver.cuMemAlloc, sent.nbytes)
    call(driver.cuMemcpyHtoD, address, sent, sent.nbytes)
    for blocks in range(1, 1501):
        cupy.cuda.driver.launchKernel(kernel, blocks, 1, 1, 32, 1, 1, 0, 0, 0, 0)
    call(driver.cuMemcpyDtoH, received, address, sent.nbytes)
    return (sent == received).all()


call(driver.cuInit, 0)
program = cupy.cuda.nvrtc.createProgram(SOURCE, "nothing.cu", [], [])
cupy.cuda.nvrtc.compileProgram(program, ["-arch=sm_80"])
IMAGE = cupy.cuda.nvrtc.getCUBIN(program)
with ThreadPoolExecutor(4) as threads:
    print(f"copied {sum(threads.map(work, range(4)))} of 4")
print("9 GiB:", driver.cuMemAlloc(9 << 30)[0].name)
