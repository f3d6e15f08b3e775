"""The selftest's kernel, `work(rounds, blocks_done)`, in a form that the driver can load."""

from typing import Any

_SOURCE = b"""
extern "C" __global__ void work(unsigned rounds, unsigned *blocks_done) {
    float x = threadIdx.x;
    for (unsigned round = 0; round < rounds; round++) x = x * 0.999f + 0.5f;
    // x is never negative, but the compiler can't tell, so every thread keeps its loop.
    if (threadIdx.x == 0 || x < 0) atomicAdd(blocks_done, 1u);
}
"""

# The same, for the driver's own compiler. Its loop runs at least once.
PTX = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry work(.param .u32 rounds, .param .u64 blocks_done) {
    .reg .pred %again, %first, %counts;
    .reg .u32 %left, %thread;
    .reg .u64 %counter;
    .reg .f32 %x;
    ld.param.u32 %left, [rounds];
    mov.u32 %thread, %tid.x;
    cvt.rn.f32.u32 %x, %thread;
ROUND:
    fma.rn.f32 %x, %x, 0f3F7FBE77, 0f3F000000;
    setp.gt.u32 %again, %left, 1;
    sub.u32 %left, %left, 1;
    @%again bra ROUND;
    setp.eq.u32 %first, %thread, 0;
    setp.lt.or.f32 %counts, %x, 0f00000000, %first;
    ld.param.u64 %counter, [blocks_done];
    cvta.to.global.u64 %counter, %counter;
    @%counts red.global.add.u32 [%counter], 1;
    ret;
}
"""


def kernel_image(arch: int, driver_cuda_major: int) -> bytes:
    """A cubin if the cuda extra can make one for this GPU and driver, and otherwise PTX.

    A cubin also loads where the driver's compiler is missing, as in some containers.
    """
    try:
        from cuda.bindings import nvrtc

        major, _ = _results(nvrtc.nvrtcVersion())
        (archs,) = _results(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, RuntimeError):  # the bindings, or NVRTC, are not installed
        return PTX
    if major > driver_cuda_major or arch not in archs:
        return PTX
    (program,) = _results(nvrtc.nvrtcCreateProgram(_SOURCE, b"work.cu", 0, [], []))
    _results(nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{arch}".encode()]))
    (size,) = _results(nvrtc.nvrtcGetCUBINSize(program))
    image = b" " * int(size)  # the bindings write into it
    _results(nvrtc.nvrtcGetCUBIN(program, image))
    _results(nvrtc.nvrtcDestroyProgram(program))
    return image


def _results(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """Every binding returns its status, then its results."""
    if int(returned[0]):
        raise RuntimeError(f"NVRTC gave {returned[0].name}")
    return returned[1:]
