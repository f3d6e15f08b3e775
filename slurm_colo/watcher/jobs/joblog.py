"""A job's own output. The user chose its paths, so they are opened only as that user."""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slurm_colo.gpu.mps import as_user
from slurm_colo.model import ColoError, printable
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.watcher.jobs.job import NodeJob


class Script(NamedTuple):
    """A batch script as it began, by the plugin's word."""

    pid: int
    stdout: str
    stderr: str
    sizes: dict[str, int]  # of those two files: what came before is not this run's

    @classmethod
    def of(cls, job: NodeJob) -> "Script | None":
        """None unless the job's script runs on this node."""
        with suppress(OSError, ValueError):
            text = Path(job.folder, "script").read_text(errors="surrogateescape")
            pid, out_size, stdout, err_size, stderr, _ = text.split("\0")
            return cls(int(pid), stdout, stderr, {stdout: int(out_size), stderr: int(err_size)})
        return None


def append(job: NodeJob, line: str) -> None:
    """Slurm passes the line on if the log is not on this node, or the job has a terminal."""
    text = f"colo: {printable(line)}"
    if script := Script.of(job):
        _dd(job, f"of={script.stderr}", "oflag=append,nonblock", "conv=notrunc,nocreat", text=text)
    else:
        with suppress(ColoError):
            Cluster().notify(job.record.slurm, text)


def read(job: NodeJob, path: str, offset: int, most_bytes: int) -> bytes:
    """The first and the last bytes from the offset on."""
    flags = "iflag=skip_bytes,count_bytes,nonblock"
    text = _dd(job, f"if={path}", flags, "bs=64K", f"skip={offset}", f"count={most_bytes}")
    if len(text) == most_bytes:
        text += b"\n" + _run(job, "tail", "-c", str(most_bytes), "--", path)
    return text


def _dd(job: NodeJob, *operands: str, text: str = "") -> bytes:
    return _run(job, "dd", *operands, text=text and f"{text}\n")


def _run(job: NodeJob, *command: str, text: str = "") -> bytes:
    try:
        done: subprocess.CompletedProcess[bytes] = subprocess.run(
            command,
            input=text.encode(),
            capture_output=True,
            timeout=5,
            env={"PATH": "/usr/bin:/bin"},
            **as_user(job.record.slurm.uid),
        )
    except (OSError, subprocess.TimeoutExpired, ColoError):
        return b""
    return done.stdout
