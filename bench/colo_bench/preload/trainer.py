"""The process that runs virtual_gpu.c. Each line of stdin is a step's kernels and a count."""

import ctypes
import json
import sys
import time
from ctypes import byref, c_double, c_size_t, c_uint64

_MOST_SAMPLES = 50_000

if __name__ == "__main__":
    program = ctypes.CDLL(None)
    program.train.restype = c_double
    for line in sys.stdin:
        program.cuInit(0)
        numbers, steps = json.loads(line)
        kernels = (c_uint64 * len(numbers))(*numbers)
        queued, room = (c_double * _MOST_SAMPLES)(), c_size_t(_MOST_SAMPLES)
        began_s = time.thread_time()
        took_ns = program.train(kernels, c_size_t(len(numbers) // 3), steps, queued, byref(room))
        cpu_s = time.thread_time() - began_s
        print(json.dumps([took_ns, cpu_s, queued[: room.value]]), flush=True)
