"""Running the checks in turn, and the report."""

import platform
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from slurm_colo.admin.selftest import checks, frameworks, preload, surveys, swap
from slurm_colo.admin.selftest.cgroup_limit import cgroup_limit
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError, Setting
from slurm_colo.admin.selftest.janitor import private_folder
from slurm_colo.admin.selftest.slo import latency, slo, slo_pytorch
from slurm_colo.gpu.report import PROOF, Report, Result, library_version
from slurm_colo.model import ColoError, printable

TRIAL_S = 25.0
_LEAVING_S = 10.0  # NVML may list our own processes for a moment after they end
_IMPORT_S = 120.0
_KEPT_REPLIES = 200  # at each end of a check
_PACKAGES = (
    *("slurm-colo", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    *("torch", "triton", "jax", "tensorflow", "cupy-cuda12x", "cupy-cuda13x"),
)


class Check(NamedTuple):
    name: str
    run: Callable[[Lab], str]
    deadline_s: float
    optional: bool = False  # a sound node may lack what it needs


_FIRST = (
    Check("kernels", checks.kernels, 45),
    Check("attach", checks.attach, 30),
    Check("threads", checks.threads, 30),
    Check("memory", checks.memory, 30),
    Check("pause", checks.pause, 30),
)
_PRELOAD = (
    Check("job-memory", preload.cap, 45),
    Check("hold", preload.hold, 45),
    Check("gate", preload.gate, 60),
    Check("load", preload.load, 45),
    Check("busy", preload.busy, 45),
    Check("pytorch", frameworks.pytorch, 150, optional=True),
)
_FIGURES = (
    Check("cost", frameworks.cost, 1.5 * TRIAL_S + 80, optional=True),
    Check("latency", latency, 6 * TRIAL_S + 200, optional=True),
    Check("frameworks", frameworks.frameworks, 400, optional=True),
)
_ROOM = Check("room", preload.room, 60)
SHORT_SWAP_CHECKS = (
    Check("swap", swap.moves, 60, optional=True),
    Check("swap-ipc", swap.shared, 60, optional=True),
)
_SWAP = (
    *SHORT_SWAP_CHECKS,
    Check("swap-full", swap.full, 90, optional=True),
    Check("swap-limit", swap.limited, 60, optional=True),
    Check("swap-peer", swap.peer, 60, optional=True),
    Check("swap-pytorch", swap.pytorch, 300, optional=True),
)
_LAST = (
    Check("slo", slo, 4 * TRIAL_S + 50),
    Check("slo-pytorch", slo_pytorch, 4 * TRIAL_S + 80, optional=True),
    Check("priority", surveys.priority, 30, optional=True),
    Check("utilization", surveys.utilization, 30, optional=True),
    Check("cgroup-limit", cgroup_limit, 30, optional=True),
    # These are the likeliest to hang MPS, so they come last.
    Check("two-users", checks.two_users, 40),
    Check("termination", checks.termination, 40),
    Check("private-shm", surveys.private_shm, 40, optional=True),
    Check("checkpoint", surveys.checkpoint, 45, optional=True),
)
CHECKS = *_FIRST, *_LAST
PRELOAD_CHECKS = _FIRST[0], *_PRELOAD, _ROOM
ALL_CHECKS = *_FIRST, *_PRELOAD, *_FIGURES, _ROOM, *_SWAP, *_LAST
SHORT_CHECKS = tuple(check for check in ALL_CHECKS if check.name in PROOF)


def begin_report(setting: Setting) -> Report:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if setting.nvml.driver:
        versions["driver"] = setting.nvml.driver
    if setting.preload:
        versions["preload"] = library_version(setting.preload)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Report(now, platform.node(), setting.device.model, setting.device.uuid, versions)


def exit_status(report: Report) -> int:
    verdicts = {result.verdict for result in report.checks}
    if "fail" in verdicts or "pass" not in verdicts:
        return 2
    not_run = {result.name for result in report.checks if result.verdict == "not run"}
    return 1 if not_run - {check.name for check in ALL_CHECKS if check.optional} else 0


def _find_mps(setting: Setting) -> None:
    """A container may have the driver's programs in a folder that is not on PATH."""
    smi = shutil.which("nvidia-smi")
    beside = str(Path(smi).resolve().parent) if smi else ""
    if found := shutil.which(setting.mps_control) or shutil.which(setting.mps_control, path=beside):
        setting.mps_control = found
    else:
        setting.no_mps = f"{setting.mps_control} is not on PATH; it comes with the NVIDIA driver"


def run_checks(setting: Setting, chosen: Sequence[Check] = CHECKS) -> Iterator[Result]:
    """One result for each check, also after Ctrl-C."""
    _find_mps(setting)
    halt, cold = None, True
    with private_folder(setting.mps_control, setting.device.uuid) as folder:
        for check in chosen:
            try:
                if reason := halt or _other_user(setting):
                    result = Result(check.name, "not run", reason)
                else:
                    if cold and (check in _FIGURES or "pytorch" in check.name):
                        cold = False
                        _import_pytorch()
                    result = _run(check, Lab(setting, folder, check.deadline_s))
            except KeyboardInterrupt:
                halt = "interrupted"
                result = Result(check.name, "not run", halt)
            yield result
            if result.verdict == "fail" and check.name == "kernels":
                halt = "no kernel runs on this GPU"
            if result.verdict == "fail" and check.name == "attach":
                setting.no_mps = "no client attaches to MPS"


def _import_pytorch() -> None:
    """From a cold disk this would use up a check's time."""
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, "-c", "import torch"], capture_output=True, timeout=_IMPORT_S
        )


def _other_user(setting: Setting) -> str | None:
    patience_s = time.monotonic() + _LEAVING_S
    while pids := sorted(setting.nvml.read(setting.device).process_mib):
        if time.monotonic() > patience_s:
            return f"pid {pids[0]} is now using the GPU; run it again when the GPU is idle"
        time.sleep(0.1)
    return None


def _run(check: Check, lab: Lab) -> Result:
    began_s, log = time.monotonic(), []
    verdict: Literal["pass", "fail", "not run"]
    with lab:
        try:
            verdict, reason = "pass", check.run(lab)
        except NotRunError as error:
            verdict, reason = "not run", str(error)
        except ColoError as error:
            verdict, reason, log = "fail", str(error), lab.mps_logs()
        except Exception as error:  # the other checks must still run
            verdict, reason = "fail", f"the check itself broke ({error!r}); please send the report"
            log = [*traceback.format_exc().splitlines(), *lab.mps_logs()]
    figures = {k: round(v, 3) if isinstance(v, float) else v for k, v in lab.figures.items()}
    seconds = round(time.monotonic() - began_s, 1)
    if len(replies := lab.replies) > 2 * _KEPT_REPLIES:
        replies[_KEPT_REPLIES:-_KEPT_REPLIES] = [f"({len(replies) - 2 * _KEPT_REPLIES} more)"]
    return Result(check.name, verdict, printable(reason), seconds, figures, log, replies)
