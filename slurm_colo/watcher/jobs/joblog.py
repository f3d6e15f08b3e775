"""A batch job's own log. The user chose its path, so it is opened only as that user."""

import re
import subprocess

from slurm_colo.gpu.mps import as_user
from slurm_colo.model import ColoError, printable
from slurm_colo.slurm.records import Job

# NVML keeps no trace of a failed allocation. These are the words of PyTorch, CUDA, JAX and CuPy.
OUT_OF_MEMORY = re.compile(
    rb"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating|cupy\.cuda\.memory\.OutOfMemoryError"
)
NO_GPU = re.compile(
    rb"No CUDA GPUs are available|no CUDA-capable device|CUDA_ERROR_NO_DEVICE|CUDA error 100\b"
)
_COPY = "-exec", "cp", "--backup=numbered", "--", "{}"


def _run(job: Job, *command: str, text: bytes = b"") -> bytes:
    try:
        done: subprocess.CompletedProcess[bytes] = subprocess.run(
            command,
            input=text,
            capture_output=True,
            timeout=2,
            env={"PATH": "/usr/bin:/bin"},
            **as_user(job.uid),
        )
    except (OSError, subprocess.TimeoutExpired, ColoError):
        return b""
    return done.stdout


def ends_with(job: Job, pattern: re.Pattern[bytes]) -> bool:
    return job.batch and bool(pattern.search(_run(job, "tail", "-c", "16384", "--", job.log_path)))


def append(job: Job, line: str) -> None:
    if not job.batch:
        return
    text = f"colo: {printable(line)}\n".encode()
    _run(job, "dd", f"of={job.log_path}", "oflag=append", "conv=notrunc,nocreat", text=text)


def keep(job: Job, run_number: int) -> None:
    """Slurm empties a requeued job's logs when it starts again, so each gets a numbered copy."""
    for path in {job.log_path, job.output_path}:
        _run(job, "find", path, "-maxdepth", "0", "-type", "f", *_COPY, f"{path}.{run_number}", ";")
