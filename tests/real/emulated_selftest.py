"""`python emulated_selftest.py TRIAL_S`: the command `colo selftest`, made to accept the emulator.

`python emulated_selftest.py worker` is its PyTorch worker, with one CPU core for a GPU.
"""

import os
import sys
from functools import partial

import emulated_worker

from slurm_colo.admin.selftest.pytorch_worker import PyTorchOrders
from slurm_colo.admin.selftest.worker import main


class OnTheCpu(PyTorchOrders):
    device = "cpu"
    width, layers, tokens, batch = 128, 2, 32, 8


if sys.argv[1] == "worker":
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    main(emulated_worker.EmulatedGpu, OnTheCpu)
else:
    from slurm_colo.cli import selftest

    selftest.refuse_emulated = lambda model: None
    selftest.TRIAL_S = float(sys.argv[1])
    selftest.CUDA_WORKER = sys.executable, emulated_worker.__file__
    selftest.Setting = partial(
        selftest.Setting, pytorch_worker=(sys.executable, __file__, "worker")
    )
    selftest.command([])
