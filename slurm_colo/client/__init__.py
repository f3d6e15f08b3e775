"""Hooks for code that runs inside a --colo job. Anywhere else they do nothing.

They use only the standard library of Python 3.9, never wait for the watcher, and raise nothing of
their own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from slurm_colo.client._idle import idle
from slurm_colo.client._link import Link
from slurm_colo.client._middleware import Middleware
from slurm_colo.client._request import Request

__all__ = ["Middleware", "idle", "request", "step"]


def request() -> Request:
    """Wrap each request in `with request():`. A streaming server also calls its `token()`."""
    return Request()


class _Neighbours:
    """Whether a job with an SLO shares our GPU, by the watcher's latest word."""

    def __init__(self) -> None:
        self._link = Link()
        self._link.greeting = "step"
        self._slo = False

    def have_slo(self) -> bool:
        while words := self._link.receive():
            if words[0] == "beside":
                self._slo = words[1:] == ["1"]
        return self._slo and self._link.connected


_neighbours = _Neighbours()


def step(synchronize: Callable[[], object] | None = None) -> None:
    """Call after each training step, so that a pause frees the GPU within one step.

    While a job with an SLO shares the GPU, it waits for the queued kernels: through PyTorch, or by
    calling `synchronize`.
    """
    if _neighbours.have_slo():
        (synchronize or _synchronize_torch)()


def _synchronize_torch() -> None:
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized() and not cuda.is_current_stream_capturing():
        cuda.synchronize()
