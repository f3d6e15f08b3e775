"""The selftest's end of a worker: orders with a deadline, and an ending that always works."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.gpu.mps import as_user
from slurm_colo.model import ColoError

CUDA_WORKER = sys.executable, "-m", "slurm_colo.admin.selftest.worker"
PYTORCH_WORKER = sys.executable, "-m", "slurm_colo.admin.selftest.pytorch_worker"
_EXIT_S = 2.0


def share_import_path() -> None:
    """Let the processes that we start import what we can, although they start in another folder."""
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))


class Client:
    """No call outlasts `deadline_s`."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        uid: int,
        deadline_s: float,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._deadline_s, self._note = deadline_s, note
        self._unread = b""
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=env,
            cwd="/",
            start_new_session=True,  # Ctrl-C must not end it with work outstanding
            **as_user(uid),
        )
        self.pid = self.process.pid
        assert self.process.stdin and self.process.stdout
        self._orders, self._answers = self.process.stdin, self.process.stdout

    def attach(self) -> Attachment:
        """Waits until the worker has its context."""
        self.attachment = msgspec.convert(self._answer("open the GPU"), Attachment)
        return self.attachment

    def close(self) -> None:
        if self._stderr.closed:
            return
        self._orders.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_S)
        self.kill()
        self._answers.close()
        if words := self._last_words():
            self._note(f"pid {self.pid} wrote: {words}")
        self._stderr.close()

    def ask(self, order: str, *arguments: int | str) -> Any:
        with suppress(BrokenPipeError):  # its last words are waiting to be read
            self._orders.write(json.dumps([order, *arguments]).encode() + b"\n")
        return self._answer(f"carry out {order!r}")

    def kill(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a hung driver can keep it from dying
            self.process.wait(_EXIT_S)

    def _last_words(self) -> str:
        self._stderr.seek(0)
        return " ".join(self._stderr.read().decode(errors="replace").split()[-80:])

    def _answer(self, task: str) -> Any:
        while True:
            line = self._line(task)
            self._note(f"pid {self.pid}, {task}: {line.decode(errors='replace')}")
            if line.startswith(b'{"answer"'):
                return json.loads(line)["answer"]
            if line.startswith(b'{"error"'):
                raise ColoError(json.loads(line)["error"])
            # Anything else is a library's chatter.

    def _line(self, task: str) -> bytes:
        while b"\n" not in self._unread:
            left_s = self._deadline_s - time.monotonic()
            if left_s <= 0 or not select.select([self._answers], [], [], left_s)[0]:
                raise ColoError(f"a CUDA process did not {task} before the deadline")
            if not (data := os.read(self._answers.fileno(), 1 << 16)):
                self.kill()
                raise ColoError(
                    f"a CUDA process ended with status {self.process.returncode} when it was to "
                    f"{task}; it said: {self._last_words() or 'nothing'}"
                )
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line
