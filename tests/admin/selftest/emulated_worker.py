"""The selftest's worker on the emulated GPU. It is not shipped, so `colo selftest` can't use it.

FLAWS lists ways in which this GPU misbehaves.
"""

import functools
import os
import re
import signal
import time

from slurm_colo.admin.selftest.worker import main
from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.model import ColoError
from slurm_colo.sandbox.emulator.cuda import Context
from slurm_colo.sandbox.emulator.gpu import NAME
from slurm_colo.sandbox.emulator.wire import EmulatorError

FLAWS = os.environ.get("FLAWS", "").split()
ROUND_S = 1e-6


def as_cuda(method):
    @functools.wraps(method)
    def call(*arguments):
        try:
            return method(*arguments)
        except EmulatorError as error:
            raise ColoError(str(error)) from error

    return call


class EmulatedGpu:
    @as_cuda
    def __init__(self):
        if "hangs" in FLAWS:
            time.sleep(600)
        if "crashes" in FLAWS:
            os.kill(os.getpid(), signal.SIGKILL)
        if "ignores-limits" in FLAWS:
            os.environ.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
            os.environ.pop("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", None)
        if "misses-daemon" in FLAWS:
            os.environ["CUDA_MPS_PIPE_DIRECTORY"] += "/elsewhere"
        print("a library's chatter", flush=True)
        self.context = Context()
        self.share = float(re.search(r"([\d.]+)% of threads", str(self.context))[1]) / 100

    def attachment(self):
        text = str(self.context)
        mps = None if "old-driver" in FLAWS else "attached to MPS" in text
        version = "12.0" if "old-driver" in FLAWS else "13.0"
        return Attachment(
            NAME, re.search(r"GPU-[\w-]+", text)[0], version, int(108 * self.share), mps
        )

    def allocate(self, mib):
        try:
            self.context.allocate(mib)
        except EmulatorError:
            return False
        return True

    def create(self, mib):
        return "creates-past-limits" in FLAWS or self.allocate(mib)

    def memory(self):
        return 81920, 81920

    def start(self, rounds, kernels):
        self.work_s = rounds * kernels * ROUND_S
        self.context.launch(self.work_s, 1)

    @as_cuda
    def finish(self):
        while self.context.pending:
            self.context.collect(1)
        return self.work_s / self.share  # a clock that the machine's load can't disturb

    def checkpoint(self, step, pid):
        if "pretends-to-checkpoint" not in FLAWS or step in FLAWS:
            raise ColoError(f"the emulated GPU has no {step}")


if __name__ == "__main__":
    main(EmulatedGpu)
