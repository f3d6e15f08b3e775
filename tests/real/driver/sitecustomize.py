"""Puts a CPU build of PyTorch on the emulated GPU, from outside the program that uses it.

A CUDA build opens a context when it first computes. With this folder on PYTHONPATH, a process
opens an emulated one when it first runs a model. So NVML lists the ranks but not their launcher.
"""

import functools
import os
import sys


@functools.cache
def _open_gpu():
    from slurm_colo.sandbox.emulator.cuda import Context

    context = Context()
    context.allocate(1024 * int(os.environ.get("EMULATED_GIB", 1)))
    os.write(2, f"opened {context}\n".encode())
    return context


class _ImportWatcher:
    """Finds no module. It is only a way to be called once PyTorch has been imported."""

    _hook = None

    def find_spec(self, *_):
        module = sys.modules.get("torch.nn.modules.module")
        if not self._hook and hasattr(module, "register_module_forward_pre_hook"):
            self._hook = module.register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, *_):
        _open_gpu()
        self._hook.remove()


if "SLURM_JOB_ID" in os.environ:
    sys.meta_path.insert(0, _ImportWatcher())
