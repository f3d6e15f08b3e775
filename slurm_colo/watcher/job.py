"""A GPU job on this node."""

import errno
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_colo.atomic import write_whole
from slurm_colo.gpu.nvml import Device
from slurm_colo.model import ProfileKey, Run, printable
from slurm_colo.slurm.records import SHARDS_PER_GPU, Job
from slurm_colo.slurm.request import Request
from slurm_colo.watcher.naming import Naming
from slurm_colo.watcher.recording import Recording

log = logging.getLogger(__name__)


class Record(Struct):
    """What a restarted watcher needs in order to carry on without slurmctld."""

    slurm: Job
    request: Request | None  # None for a job without --colo
    gpus: list[Device]
    started_s: float  # Unix time
    began_s: float  # the same moment on the monotonic clock, which cannot jump
    recording: Recording
    threads_pct: int = 100
    key: ProfileKey | None = None
    mps: bool = False
    credited_min: int = 0  # added to its time limit for being paused
    shared: bool = False  # whether it ever had a neighbour
    notices: list[str] = []
    naming: Naming = Naming.UUIDS
    served: list[Device] = []  # the GPUs of its MPS daemon


@dataclass
class NodeJob:
    folder: Path
    record: Record
    pids: set[int] = field(default_factory=set)
    gpu_pids: set[int] = field(default_factory=set)
    util_pct: float | None = None
    memory_mib: int | None = None
    paused_s: float = 0.0
    unreported: bool = True  # it has samples that the dispatcher lacks

    @classmethod
    def load(cls, folder: Path) -> "NodeJob | None":
        try:
            return cls(folder, msgspec.json.decode((folder / "record").read_bytes(), type=Record))
        except (OSError, ValueError):
            return None

    @property
    def gpu(self) -> Device:
        """The first of its GPUs."""
        return self.record.gpus[0]

    @property
    def reserved_mib(self) -> int | None:
        binding = self.record.slurm.binding
        return self.gpu.total_mib * binding.shards // SHARDS_PER_GPU if binding else None

    def run(self, node: str, until_s: float, out_of_memory_mib: int | None = None) -> Run | None:
        record = self.record
        if record.key is None:
            return None
        return Run(
            run_id=f"{node}-{record.slurm.raw_id}-{record.started_s:.0f}",
            key=record.key,
            started_s=record.started_s,
            duration_s=max(0.0, until_s - record.began_s),
            interval_s=record.recording.interval_s,
            util_pct=list(record.recording.util_pct),
            peak_mem_mib=record.recording.peak_mem_mib,
            job_id=record.slurm.job_id,
            submitted_s=record.slurm.submit_s,
            gpus=len(record.gpus),
            out_of_memory_mib=out_of_memory_mib,
        )

    def arguments(self) -> str | None:
        """The script's arguments, once its first step has begun."""
        if self.record.request and self.record.slurm.batch:
            return self.record.request.args  # what the dispatcher keyed it by
        try:
            return (self.folder / "arguments").read_text(errors="replace")
        except OSError:
            return None

    def save(self) -> None:
        self._write("record", msgspec.json.encode(self.record))

    def write_task(self, variables: Mapping[str, str], notices: Sequence[str]) -> None:
        record = self.record
        names = record.naming.names(record.gpus, record.served if record.mps else None)
        lines = [f"{name}={value}" for name, value in variables.items()]
        lines += [f"CUDA_VISIBLE_DEVICES={','.join(names)}"] if names else []
        lines += [f"COLO_GPU_UUIDS={','.join(gpu.uuid for gpu in record.gpus)}"]
        lines += [f"gpu {gpu.index} {gpu.uuid}" for gpu in record.gpus]
        lines += [f">{printable(notice)}" for notice in notices]
        # The plugin reads it after it has become the user.
        self._write("task", "".join(f"{line}\n" for line in lines).encode(), 0o644)

    def write_summary(self, text: str) -> None:
        self._write("summary", printable(text).encode())

    def _write(self, name: str, content: bytes, mode: int = 0o600) -> None:
        try:
            write_whole(self.folder / name, content, mode)
        except FileNotFoundError:
            pass  # the epilog has just moved the folder
        except OSError as error:
            if error.errno != errno.ENOSPC:  # which is reported once, for the node
                log.warning("cannot write %s: %s", self.folder / name, error.strerror)
