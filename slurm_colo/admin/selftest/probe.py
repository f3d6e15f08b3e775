"""Whether a CUDA process started from this environment attaches to MPS."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from slurm_colo.admin.selftest.client import Client
from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.model import printable

_DEADLINE_S = 60.0


def probe(worker: Sequence[str], mps_control: str) -> tuple[Attachment, bool | None]:
    """What the process saw, and whether it attached. None: there is no way to tell."""
    uid, directory = os.geteuid(), os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    with closing(Client(worker, os.environ, uid, time.monotonic() + _DEADLINE_S)) as client:
        seen = client.attach()
        if seen.mps is not None or not (directory and shutil.which(mps_control)):
            return seen, seen.mps
        daemon = MpsDaemon(mps_control, Path(directory), seen.uuid, uid)
        return seen, daemon.answers() and client.pid in daemon.clients()


def describe(seen: Attachment, attached: bool | None) -> str:
    gpu = f"{printable(seen.model)} ({seen.uuid}), {seen.sms} SMs"
    if attached is None:
        return (
            f"cannot tell whether MPS is in use on {gpu}: a driver with CUDA {seen.driver_cuda} "
            "does not say, and the MPS daemon cannot be asked from here"
        )
    if attached:
        return f"attached to MPS on {gpu}"
    directory = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    next_step = (
        f"no daemon answers in {printable(directory)}; in a container, mount that folder and "
        "share the host's IPC namespace"
        if directory
        else "CUDA_MPS_PIPE_DIRECTORY is not set; submit with --colo, and pass it to containers"
    )
    return f"not attached to MPS on {gpu}, so no limit applies: {next_step}"
