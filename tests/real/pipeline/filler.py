"""Works in every other phase of the clock, and rests in the others: `filler.py PHASE_SECONDS`.

With the preload it works on the emulated GPU, and without it on a stage's core. After each phase of
work it prints the phase's number and the seconds of work that it got done.
"""

import os
import sys
import time

from slurm_colo.sandbox.emulator.cuda import open_context

KERNEL_S, phase_s = 0.0005, float(sys.argv[1])
on_gpu = "COLO_PRELOAD_SOCKET" in os.environ
if not on_gpu:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["SLURM_JOB_GPUS"])]])
context = open_context()
context.allocate(1024)
while True:
    phase = 2 * int(time.monotonic() / phase_s / 2) + 2
    time.sleep(max(phase * phase_s - time.monotonic(), 0))
    before_s, kernels = time.process_time(), 0
    while time.monotonic() < (phase + 1) * phase_s:
        if on_gpu:
            context.launch(KERNEL_S, 1)
            context.collect(0)
            kernels += 1
    print("worked", phase, kernels * KERNEL_S if on_gpu else time.process_time() - before_s)
