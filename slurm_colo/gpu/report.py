"""What `colo selftest` found on a GPU. By it a watcher knows if it may use the preload."""

import hashlib
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

from slurm_colo.model import ColoError, printable

# The checks that a node must pass before its jobs get the preload.
PROOF = "kernels", "job-memory", "hold"
# And before they are swapped.
SWAP_PROOF = *PROOF, "swap", "swap-ipc"


class Result(Struct, frozen=True):
    name: str
    verdict: Literal["pass", "fail", "not run"]
    reason: str
    seconds: float = 0.0
    figures: dict[str, float | bool | None] = {}
    log: list[str] = []
    replies: list[str] = []  # what MPS and the CUDA processes were asked, and what they said


class Report(Struct):
    started: str
    host: str
    gpu_model: str
    gpu_uuid: str
    versions: dict[str, str]
    checks: list[Result] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig"), type=cls)
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            raise ColoError(
                printable(f"cannot read {path} ({error}); name a report of `colo selftest`")
            ) from error

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def is_of(self, driver: str | None, library: str) -> bool:
        """`library` is a `library_version`."""
        tried = self.versions.get("driver"), self.versions.get("preload")
        return driver is not None and tried == (driver, library)

    def objection(self, checks: tuple[str, ...] = PROOF) -> str | None:
        """Why it does not prove that the preload works."""
        results = {result.name: result for result in self.checks}
        for name in checks:
            if name not in results:
                return f"the check {name} did not run"
            if results[name].verdict != "pass":
                return f"the check {name} did not pass ({results[name].reason})"
        return None


def library_version(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def proof_path(spool_dir: str, node: str) -> Path:
    return Path(spool_dir, f"{node}-preload.json")
