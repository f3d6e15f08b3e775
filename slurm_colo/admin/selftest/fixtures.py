"""What a check works with: the GPU, private MPS daemons and CUDA processes, all undone after it."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_colo.admin.selftest.client import PYTORCH_WORKER, Client
from slurm_colo.gpu.mps import MpsDaemon
from slurm_colo.gpu.nvml import Device, Nvml
from slurm_colo.model import ColoError, printable

KERNEL_S = 0.002  # one kernel, alone on the whole GPU
_LOG_LINES = 15


class NotRunError(Exception):
    """The check cannot tell here. The message says why, and how to make it run."""


@dataclass
class Setting:
    """What all checks share."""

    nvml: Nvml
    device: Device
    mps_control: str
    worker: Sequence[str]
    trial_s: float  # of load, under each controller
    no_mps: str | None = None  # why MPS can't be used
    rounds: int = 0  # for a kernel of KERNEL_S; the first check finds it
    pytorch_worker: Sequence[str] = PYTORCH_WORKER
    preload: Path | None = None  # the library


class Lab(ExitStack):
    """One check's. The check fills in `figures`, which are reported even if it then fails."""

    def __init__(self, setting: Setting, folder: Path, seconds: float) -> None:
        super().__init__()
        self.setting = setting
        self.worker = setting.worker
        self.deadline_s = time.monotonic() + seconds
        self.figures: dict[str, float | None] = {}
        self._folder = folder
        self._daemons: dict[int, MpsDaemon] = {}

    def daemon(self, uid: int | None = None) -> MpsDaemon:
        uid = os.geteuid() if uid is None else uid
        if self.setting.no_mps:
            raise NotRunError(self.setting.no_mps)
        if uid not in self._daemons:
            program, gpu_uuid = self.setting.mps_control, self.setting.device.uuid
            daemon = self._daemons[uid] = MpsDaemon(program, self._folder / str(uid), gpu_uuid, uid)
            self.callback(daemon.stop)
            try:
                daemon.start()
            except ColoError as error:
                raise ColoError(f"the MPS daemon did not start: {error}") from error
        return self._daemons[uid]

    def mps_client(
        self,
        threads_pct: int = 100,
        limit_mib: int | None = None,
        uid: int | None = None,
        *,
        priority: int | None = None,
        prefix: Sequence[str] = (),
        patience_s: float = math.inf,
    ) -> Client:
        """A process with the environment that the watcher gives a job, run under `prefix`."""
        variables = self.daemon(uid).client_environment(threads_pct, limit_mib)
        if priority is not None:
            variables["CUDA_MPS_CLIENT_PRIORITY"] = str(priority)
        return self._client(prefix, variables, uid, patience_s)

    def plain_client(self, prefix: Sequence[str] = ()) -> Client:
        # With no directory named, it would join a site's own daemon in /tmp/nvidia-mps.
        nowhere = {"CUDA_MPS_PIPE_DIRECTORY": str(self._folder / "none")}
        return self._client(prefix, {"CUDA_VISIBLE_DEVICES": self.setting.device.uuid, **nowhere})

    def any_client(self, prefix: Sequence[str] = ()) -> Client:
        return self.plain_client(prefix) if self.setting.no_mps else self.mps_client(prefix=prefix)

    def work(self, seconds: float) -> tuple[int, int]:
        """The rounds and kernels that take so long alone."""
        return self.setting.rounds, round(seconds / KERNEL_S)

    def mps_logs(self) -> list[str]:
        lines = []
        for path in sorted(self._folder.glob("*/*.log")):
            # Another user owns one of these directories.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with suppress(OSError), os.fdopen(os.open(path, flags), "rb") as log:
                last = (log.read() or b"").decode(errors="replace").splitlines()[-_LOG_LINES:]
                lines += [f"{path.parent.name}/{path.name}: {printable(line)}" for line in last]
        return lines

    def _client(
        self,
        prefix: Sequence[str],
        variables: Mapping[str, str],
        uid: int | None = None,
        patience_s: float = math.inf,
    ) -> Client:
        # CUDA_LAUNCH_BLOCKING, CUDA_MPS_* and the like would change what is measured.
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("CUDA_") or name in ("CUDA_HOME", "CUDA_PATH")
        }
        uid = os.geteuid() if uid is None else uid
        deadline_s = min(self.deadline_s, time.monotonic() + patience_s)
        client = Client([*prefix, *self.worker], {**kept, **variables}, uid, deadline_s)
        self.enter_context(client)
        if client.attachment.uuid != self.setting.device.uuid:
            raise ColoError(f"CUDA opened {client.attachment.uuid}, which is not the chosen GPU")
        client.ask("run", 1, 1)  # compiles the kernel, outside any timing
        return client
