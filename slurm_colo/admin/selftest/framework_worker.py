"""`python framework_worker.py NAME`: on a line of input, one framework computes on the GPU.

It answers as worker.py does, with the result, or null if the framework finds no GPU. It needs
nothing of ours, and nothing here touches CUDA first: a framework must find the driver by itself.
"""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

_SIDE = 256  # of matrices of small whole numbers, whose products are exact on any GPU


def _matrix(library: Any, **options: Any) -> Any:
    return library.arange(_SIDE * _SIDE, **options).reshape(_SIDE, _SIDE) % 5


def _pytorch(allocator: str = "") -> float | None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return None
    matrix = _matrix(torch, device="cuda").float().requires_grad_()
    (matrix @ matrix).relu().sum().backward()
    return float(matrix.grad.double().sum())


def _triton() -> float | None:
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return None
    doubled = torch.compile(lambda matrix: 2 * matrix + 1)  # which writes a Triton kernel
    return float(doubled(_matrix(torch, device="cuda")).sum())


def _jax() -> float | None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = import_module("jax")
    if jax.default_backend() != "gpu":
        return None
    matrix = _matrix(jax.numpy, dtype="float32")
    return float(jax.jit(lambda each: (each @ each).max())(matrix))


def _tensorflow() -> float | None:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    tensorflow = import_module("tensorflow")
    if not tensorflow.config.list_physical_devices("GPU"):
        return None
    matrix = tensorflow.constant(_matrix(import_module("numpy"), dtype="float32"))
    return float(tensorflow.reduce_max(matrix @ matrix))


def _cupy() -> float | None:
    cupy = import_module("cupy")
    if not cupy.cuda.is_available():
        return None
    matrix = _matrix(cupy, dtype="float32")
    return float((matrix @ matrix).max())


# By name: the module that must be installed, and the work.
FRAMEWORKS: dict[str, tuple[str, Callable[[], float | None]]] = {
    "PyTorch": ("torch", _pytorch),
    "PyTorch with expandable_segments": ("torch", lambda: _pytorch("expandable_segments:True")),
    "PyTorch with cudaMallocAsync": ("torch", lambda: _pytorch("backend:cudaMallocAsync")),
    "Triton": ("triton", _triton),
    "JAX": ("jax", _jax),
    "TensorFlow": ("tensorflow", _tensorflow),
    "CuPy": ("cupy", _cupy),
}

if __name__ == "__main__":
    for _ in sys.stdin:
        try:
            said: dict[str, object] = {"answer": FRAMEWORKS[sys.argv[1]][1]()}
        except Exception as error:
            said = {"error": f"{error!r:.300}"}
        print(f"\n{json.dumps(said)}", flush=True)
