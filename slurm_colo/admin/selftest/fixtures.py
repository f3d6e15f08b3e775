"""What a check works with: the GPU, private MPS daemons and CUDA processes, all undone after it."""

import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from slurm_colo.admin.selftest.client import PYTORCH_WORKER, Client
from slurm_colo.gpu.mps import MpsDaemon, ServerError
from slurm_colo.gpu.nvml import Device, Nvml
from slurm_colo.model import ColoError, printable

KERNEL_S = 0.002  # one kernel, alone on the whole GPU
_LOG_LINES = 15
_REPLY_LENGTH = 1000


class NotRunError(Exception):
    """The check cannot tell here. The message says why, and how to make it run."""


def expect_soon(is_so: Callable[[], object], fault: str) -> float:
    """Returns how long it took."""
    began_s = time.monotonic()
    while not is_so():
        if time.monotonic() > began_s + 10:
            raise ColoError(fault)
        time.sleep(0.01)
    return time.monotonic() - began_s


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
    no_preload: str = "no preload was given"  # why there is none
    allowed: str | None = ""  # the GPUs among which a second may be chosen; None for all


class Lab(ExitStack):
    """One check's. The check fills in `figures`, which are reported even if it then fails."""

    def __init__(self, setting: Setting, folder: Path, seconds: float) -> None:
        super().__init__()
        self.setting = setting
        self.worker = setting.worker
        self.deadline_s = time.monotonic() + seconds
        self.figures: dict[str, float | None] = {}
        self.replies: list[str] = []
        self._pytorch_runs = False
        self._folder = folder
        self._daemons: dict[str, MpsDaemon] = {}

    def note(self, reply: str) -> None:
        self.replies.append(printable(reply[:_REPLY_LENGTH]))

    def daemon(self, uid: int | None = None, *, own: bool = False) -> MpsDaemon:
        """The user's one daemon, or with `own` a new one, as each job has by default."""
        uid = os.geteuid() if uid is None else uid
        if self.setting.no_mps:
            raise NotRunError(self.setting.no_mps)
        name = f"{uid}-{len(self._daemons)}" if own else str(uid)
        if name not in self._daemons:
            program, gpu_uuid = self.setting.mps_control, self.setting.device.uuid
            daemon = self._daemons[name] = MpsDaemon(program, self._folder / name, gpu_uuid, uid)
            daemon.on_reply = self.note
            self.callback(daemon.stop)
            try:
                try:
                    daemon.start()
                except ServerError as error:  # we may have misread it, and a client will tell
                    self.note(f"{error}; trying a client anyway")
                    self.figures["server_confirmed"] = False
                    daemon.launch()
            except ColoError as error:
                raise ColoError(f"the MPS daemon did not start: {error}") from error
        return self._daemons[name]

    def mps_client(
        self,
        threads_pct: int = 100,
        limit_mib: int | None = None,
        uid: int | None = None,
        *,
        priority: int | None = None,
        prefix: Sequence[str] = (),
        patience_s: float = math.inf,
        own_server: bool = False,
    ) -> Client:
        """A process with the environment that the watcher gives a job, run under `prefix`."""
        variables = self.daemon(uid, own=own_server).client_environment(threads_pct, limit_mib)
        if priority is not None:
            variables["CUDA_MPS_CLIENT_PRIORITY"] = str(priority)
        return self._client(prefix, variables, uid, patience_s)

    def plain_client(self, prefix: Sequence[str] = ()) -> Client:
        return self._client(prefix, self._without_mps())

    def any_client(self, prefix: Sequence[str] = ()) -> Client:
        """As a job runs by default: under an MPS server of its own, where there is MPS."""
        if self.setting.no_mps:
            return self.plain_client(prefix)
        return self.mps_client(prefix=prefix, own_server=True)

    def program(self, command: Sequence[str], patience_s: float) -> Client:
        """One that answers orders, but opens the GPU only when it likes."""
        return self._start(command, self._without_mps(), None, patience_s)

    def use_pytorch(self) -> None:
        """For the clients from now on."""
        if not find_spec("torch"):
            raise NotRunError(f"{sys.executable} has no PyTorch; run it with a Python that has")
        self.worker = self.setting.pytorch_worker

    def load(self, client: Client) -> str:
        """Builds its model, and returns PyTorch's version."""
        try:
            return str(client.ask("load"))
        except ColoError as error:
            if self._pytorch_runs:
                raise
            raise NotRunError(f"this PyTorch does not run on the GPU: {error}") from error
        finally:
            self._pytorch_runs = True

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
        client = self._start([*prefix, *self.worker], variables, uid, patience_s)
        if client.attach().uuid != self.setting.device.uuid:
            raise ColoError(f"CUDA opened {client.attachment.uuid}, which is not the chosen GPU")
        client.ask("run", 1, 1)  # compiles the kernel, outside any timing
        return client

    def _without_mps(self) -> dict[str, str]:
        # With no directory named, it would join a site's own daemon in /tmp/nvidia-mps.
        nowhere = {"CUDA_MPS_PIPE_DIRECTORY": str(self._folder / "none")}
        return {"CUDA_VISIBLE_DEVICES": self.setting.device.uuid, **nowhere}

    def _start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        uid: int | None,
        patience_s: float,
    ) -> Client:
        # CUDA_LAUNCH_BLOCKING, CUDA_MPS_* and the like would change what is measured.
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("CUDA_") or name in ("CUDA_HOME", "CUDA_PATH")
        }
        uid = os.geteuid() if uid is None else uid
        deadline_s = min(self.deadline_s, time.monotonic() + patience_s)
        client = Client(command, {**kept, **variables}, uid, deadline_s, self.note)
        self.callback(client.close)
        return client
