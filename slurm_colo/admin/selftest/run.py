"""Running the checks in turn, and the report."""

import platform
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from slurm_colo.admin.selftest import checks, preload, surveys
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError, Setting
from slurm_colo.admin.selftest.janitor import private_folder
from slurm_colo.admin.selftest.slo import slo, slo_pytorch
from slurm_colo.model import ColoError, printable

TRIAL_S = 25.0
_ALL_S = 440.0  # leaves time to start and to clean up, within eight minutes
_LEAVING_S = 10.0  # NVML may list our own processes for a moment after they end
_PACKAGES = "slurm-colo", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "torch"


class Check(NamedTuple):
    name: str
    run: Callable[[Lab], str]
    deadline_s: float
    optional: bool = False  # a sound node may lack what it needs


CHECKS = (
    Check("kernels", checks.kernels, 45),
    Check("attach", checks.attach, 30),
    Check("threads", checks.threads, 30),
    Check("memory", checks.memory, 30),
    Check("pause", checks.pause, 30),
    Check("slo", slo, 4 * TRIAL_S + 50),
    Check("slo-pytorch", slo_pytorch, 4 * TRIAL_S + 80, optional=True),
    Check("priority", surveys.priority, 30, optional=True),
    Check("utilization", surveys.utilization, 30, optional=True),
    # These are the likeliest to hang MPS, so they come last.
    Check("two-users", checks.two_users, 40),
    Check("termination", checks.termination, 40),
    Check("private-shm", surveys.private_shm, 40, optional=True),
    Check("checkpoint", surveys.checkpoint, 45, optional=True),
)
PRELOAD_CHECKS = (
    CHECKS[0],
    Check("gate", preload.gate, 60),
    Check("job-memory", preload.cap, 45),
    Check("load", preload.load, 45),
    Check("busy", preload.busy, 45),
    Check("pytorch", preload.pytorch, 150, optional=True),
    Check("room", preload.room, 60),
)


def driver_version() -> str | None:
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return None


class Result(Struct, frozen=True):
    name: str
    verdict: Literal["pass", "fail", "not run"]
    reason: str
    seconds: float = 0.0
    figures: dict[str, float | None] = {}
    log: list[str] = []


class Report(Struct):
    started: str
    host: str
    gpu_model: str
    gpu_uuid: str
    versions: dict[str, str]
    checks: list[Result] = []

    @classmethod
    def begin(cls, setting: Setting) -> Self:
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        if driver := driver_version():
            versions["driver"] = driver
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(now, platform.node(), setting.device.model, setting.device.uuid, versions)

    def exit_status(self) -> int:
        verdicts = {result.verdict for result in self.checks}
        if "fail" in verdicts or "pass" not in verdicts:
            return 2
        not_run = {result.name for result in self.checks if result.verdict == "not run"}
        optional = {check.name for check in (*CHECKS, *PRELOAD_CHECKS) if check.optional}
        return 1 if not_run - optional else 0


def run_checks(setting: Setting, chosen: Sequence[Check] = CHECKS) -> Iterator[Result]:
    """One result for each check, also after Ctrl-C."""
    if not shutil.which(setting.mps_control):
        setting.no_mps = f"{setting.mps_control} is not on PATH; it comes with the NVIDIA driver"
    ends_s, halt = time.monotonic() + _ALL_S, None
    with private_folder(setting.mps_control, setting.device.uuid) as folder:
        for check in chosen:
            try:
                halt = halt or _reason_to_halt(setting, ends_s)
                if halt:
                    result = Result(check.name, "not run", halt)
                else:
                    seconds = min(check.deadline_s, ends_s - time.monotonic())
                    result = _run(check, Lab(setting, folder, seconds))
            except KeyboardInterrupt:
                halt = "interrupted"
                result = Result(check.name, "not run", halt)
            yield result
            if result.verdict == "fail" and check.name == "kernels":
                halt = "no kernel runs on this GPU"
            if result.verdict == "fail" and check.name == "attach":
                setting.no_mps = "no client attaches to MPS"


def _reason_to_halt(setting: Setting, ends_s: float) -> str | None:
    patience_s = time.monotonic() + _LEAVING_S
    while pids := sorted(setting.nvml.read(setting.device).process_mib):
        if time.monotonic() > patience_s:
            return f"pid {pids[0]} is now using the GPU; run it again when the GPU is idle"
        time.sleep(0.1)
    return "earlier checks used up the time" if ends_s - time.monotonic() < 10 else None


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
    return Result(check.name, verdict, printable(reason), seconds, figures, log)
