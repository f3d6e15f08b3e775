"""`python -m ...prove GPU_UUID LIBRARY REPORT [swap]`: the short checks that a watcher runs.

They use no MPS and little memory, so the watcher may kill them whenever a job needs the GPU.
"""

import sys
from pathlib import Path

from slurm_colo.admin.selftest.choice import choose
from slurm_colo.admin.selftest.client import CUDA_WORKER, share_import_path
from slurm_colo.admin.selftest.fixtures import Setting
from slurm_colo.admin.selftest.run import SHORT_CHECKS, SHORT_SWAP_CHECKS, begin_report, run_checks
from slurm_colo.atomic import write_whole
from slurm_colo.gpu.nvml import Nvml
from slurm_colo.model import ColoError


def prove(gpu_uuid: str, library: Path, path: Path, *, swaps: bool = False) -> None:
    share_import_path()
    nvml = Nvml()
    setting = Setting(nvml, choose(nvml, gpu_uuid), "", CUDA_WORKER, 0, preload=library)
    report = begin_report(setting)
    report.checks += run_checks(setting, SHORT_CHECKS + SHORT_SWAP_CHECKS * swaps)
    write_whole(path, report.encode(), 0o644)


if __name__ == "__main__":
    try:
        prove(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), swaps="swap" in sys.argv[4:])
    except (ColoError, OSError) as error:
        sys.exit(str(error))
