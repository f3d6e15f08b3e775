"""What is left to tell a job once its epilog has run."""

import re

from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.naming import Naming

_NO_GPU = re.compile(
    rb"No CUDA GPUs are available|no CUDA-capable device|CUDA_ERROR_NO_DEVICE|CUDA error 100\b"
)


def explain_no_gpu(job: NodeJob) -> None:
    """A script may have named its GPU by the node's number, which its MPS daemon does not use."""
    script, renumbered = joblog.Script.of(job), (Naming.UUIDS, Naming.GUARDED)
    if not (script and job.record.mps.attached and job.record.environment.naming in renumbered):
        return
    if _NO_GPU.search(joblog.read(job, script.stderr, script.sizes[script.stderr], 16384)):
        joblog.append(
            job,
            "under MPS this job's GPUs count from 0, so the numbers in SLURM_JOB_GPUS do not name "
            "them; leave CUDA_VISIBLE_DEVICES as it is, or set it to $COLO_GPU_UUIDS",
        )
