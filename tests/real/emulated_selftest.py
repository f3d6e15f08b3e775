"""`python emulated_selftest.py TRIAL_S [OPTION...]`: `colo selftest`, made to accept the emulator.

`python emulated_selftest.py worker` is its PyTorch worker. One CPU core computes for it, and each
step and request also runs a kernel on the stand-in driver.
"""

import os
import sys
from functools import partial

from slurm_colo.admin.selftest.pytorch_worker import PyTorchOrders
from slurm_colo.admin.selftest.worker import main
from slurm_colo.gpu.cuda import Cuda


class OnTheCpu(PyTorchOrders):
    device = "cpu"
    width, layers, tokens, batch = 128, 2, 32, 8

    def _step(self, *size):
        super()._step(*size)
        self._work(2000, 2)

    def _request(self, *size):
        super()._request(*size)
        self._work(2000, 2)


if sys.argv[1] == "worker":
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    main(Cuda, OnTheCpu)
else:
    from slurm_colo.cli import selftest

    selftest.refuse_emulated = lambda model: None
    selftest.TRIAL_S = float(sys.argv[1])
    selftest.Setting = partial(
        selftest.Setting, pytorch_worker=(sys.executable, __file__, "worker")
    )
    selftest.command(sys.argv[2:])
