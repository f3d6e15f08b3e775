"""A job's context on an emulated GPU: what the CUDA driver does for a real one."""

import contextlib
import os

from slurm_colo.model import format_size
from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.driver import DriverContext

_LOST = "the emulated GPU has gone; see whether the sandbox is still up"


class Context:
    """Opens the first GPU in CUDA_VISIBLE_DEVICES. Failures raise wire.EmulatorError."""

    def __init__(self) -> None:
        self.pending = 0  # launches that have not been seen to end
        self._node = wire.connect_to_node()
        self._daemon: wire.Channel | None = None
        try:
            uuids = self._node.ask(op="list")["uuids"]
            devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            self._grant = self._attach_to_mps() or wire.without_mps(devices, uuids)
            self._node.ask(op="open", **self._grant)
        except ConnectionError as error:
            raise wire.EmulatorError(_LOST) from error
        self._index = uuids.index(self._grant["uuid"])

    def __str__(self) -> str:
        server_pid, limit_mib = self._grant["server_pid"], self._grant["limit_mib"]
        mps = f"attached to MPS server {server_pid}" if server_pid else "without MPS"
        limit = "no memory limit" if limit_mib is None else f"memory limit {format_size(limit_mib)}"
        threads = f"{self._grant['threads_pct']:g}% of threads"
        return f"emulated GPU {self._index} ({self._grant['uuid']}), {mps}, {threads}, {limit}"

    def fileno(self) -> int:
        """Readable when `collect` has news."""
        return self._node.socket.fileno()

    def allocate(self, mib: int) -> None:
        """Call it with no launch pending."""
        self._send(op="allocate", mib=mib)
        self._receive()

    def launch(self, work_s: float, width: float) -> None:
        self._send(op="launch", work_s=work_s, width=width)
        self.pending += 1

    def collect(self, timeout_s: float) -> int:
        """Count the launches that have ended, waiting up to `timeout_s` for the first."""
        ended = 0
        while self._node.ready(0 if ended else timeout_s):
            self._receive()
            self.pending -= 1
            ended += 1
        return ended

    def close(self) -> None:
        self._node.close()
        if self._daemon:
            self._daemon.close()

    def _attach_to_mps(self) -> wire.Message | None:
        """As in CUDA, a daemon that can't be reached is passed over in silence."""
        try:
            self._daemon = wire.Channel.connect(wire.mps_directory("PIPE") / "control")
            return self._daemon.ask(
                devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
                threads=os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
                limits=os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""),
            )
        except OSError:
            return None

    def _send(self, **request: object) -> None:
        with contextlib.suppress(ConnectionError):  # the reason is waiting to be received
            self._node.send(**request)

    def _receive(self) -> None:
        try:
            self._node.receive()
        except ConnectionError as error:
            raise wire.EmulatorError(_LOST) from error


AnyContext = Context | DriverContext


def open_context() -> AnyContext:
    """Through the driver API if the job has the preload, which governs only such calls."""
    return DriverContext() if "COLO_PRELOAD_SOCKET" in os.environ else Context()
