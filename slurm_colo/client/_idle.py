"""Tells the watcher of a pipeline's bubbles."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slurm_colo.client._link import Link

_link = Link()


@contextmanager
def idle() -> Iterator[None]:
    """Wrap each wait for another stage in `with idle():`, to lend the GPU meanwhile.

    It takes effect for a job with a --colo-slowdown of 1.1 or less. The wait must block the host,
    so under NCCL synchronize before it and inside it.
    """
    began_s = time.monotonic()
    _link.send(f"idle {_gpu()}")
    try:
        yield
    finally:
        _link.send(f"busy {time.monotonic() - began_s:.6f}")


def _gpu() -> str:
    uuids, cuda = os.environ.get("COLO_GPU_UUIDS", "").split(","), sys.modules.get("torch.cuda")
    rank = os.environ.get("LOCAL_RANK", "")
    number: int = int(rank) if rank.isdecimal() else 0
    if cuda and cuda.is_initialized():
        number = cuda.current_device()
    return uuids[number % len(uuids)]
