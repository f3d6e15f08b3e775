"""Triton's compiler, loader and launcher, which need only the driver."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver


class WithoutPyTorch(CudaDriver):
    """Triton asks PyTorch for these, which would ask the CUDA runtime."""

    def __init__(self):
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", 80, 32)


@triton.jit
def count(limit):
    tl.device_assert(tl.program_id(0) < limit)


if __name__ == "__main__":
    from cuda.bindings import driver

    driver.cuInit(0)
    triton.runtime.driver.set_active(WithoutPyTorch())
    for _ in range(50):
        count[(4,)](8)
    driver.cuCtxSynchronize()
    print("launched")
