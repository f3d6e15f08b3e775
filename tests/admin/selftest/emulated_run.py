"""`python emulated_run.py MPS_CONTROL TRIAL_S CHECK...`: the checks, on the emulated GPU.

CHECK is a name, or NAME=DEADLINE_S. Each result is printed as a line of JSON.
If PRELOAD names that library, they are its checks, with the real worker on the stand-in libcuda.
ALLOWED lists the GPUs that it may use, and CHARGED_MIB what a cgroup shows at each look.
"""

import os
import sys
from pathlib import Path

import msgspec

from slurm_colo.admin.selftest import run, swap
from slurm_colo.admin.selftest.choice import choose
from slurm_colo.admin.selftest.client import CUDA_WORKER
from slurm_colo.admin.selftest.fixtures import Setting
from slurm_colo.admin.selftest.run import ALL_CHECKS, run_checks
from slurm_colo.gpu.nvml import Nvml

run._LEAVING_S = 2  # the emulator forgets a process at once
mps_control, trial_s, *names = sys.argv[1:]
deadlines_s = dict(name.partition("=")[::2] for name in names)
chosen = [
    check._replace(deadline_s=float(deadlines_s[check.name] or 120))
    for check in ALL_CHECKS
    if check.name in deadlines_s
]
nvml = Nvml()
worker = sys.executable, str(Path(__file__).with_name("emulated_worker.py"))
setting = Setting(nvml, choose(nvml, "1"), mps_control, worker, float(trial_s), rounds=2000)
setting.allowed = os.environ.get("ALLOWED", "1")
if readings := [*map(int, os.environ.get("CHARGED_MIB", "").split())]:
    swap._charged_mib = lambda _: readings.pop(0)
if library := os.environ.get("PRELOAD"):
    setting.worker, setting.preload = CUDA_WORKER, Path(library)
for result in run_checks(setting, chosen):
    print(msgspec.json.encode(result).decode(), flush=True)
