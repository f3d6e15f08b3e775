"""`colo selftest`."""

import os
import signal
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from slurm_colo.admin.selftest.choice import choose, refuse_emulated
from slurm_colo.admin.selftest.client import CUDA_WORKER, share_import_path
from slurm_colo.admin.selftest.fixtures import Setting
from slurm_colo.admin.selftest.probe import describe, probe
from slurm_colo.admin.selftest.run import (
    ALL_CHECKS,
    CHECKS,
    PRELOAD_CHECKS,
    TRIAL_S,
    Check,
    begin_report,
    exit_status,
    run_checks,
)
from slurm_colo.admin.selftest.table import table
from slurm_colo.admin.setup.preload import build_preload
from slurm_colo.config import WatcherSettings
from slurm_colo.gpu.nvml import Nvml
from slurm_colo.gpu.report import Report, Result
from slurm_colo.model import ColoError, printable

_MPS_CONTROL = WatcherSettings().mps_control
_COLOURS = {"pass": "green", "fail": "red", "not run": "yellow"}


@click.command("selftest")
@click.option("--gpu", metavar="INDEX|UUID", help="The GPU to test; by default the first idle one.")
@click.option(
    "--report",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the JSON report goes; by default colo-selftest-DATE-TIME.json.",
)
@click.option("--probe", "only_probe", is_flag=True, help="In a job: only say if MPS is in use.")
@click.option("--preload", is_flag=True, help="Check the preload instead.")
@click.option("--all", "everything", is_flag=True, help="Both, and measure under real frameworks.")
@click.option("--only", metavar="CHECK,...", multiple=True, help="Just these checks.")
@click.option(
    "--table",
    "finished",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="REPORT",
    help="Test nothing, and print that report's figures as a Markdown table.",
)
def command(
    gpu: str | None,
    path: Path | None,
    only_probe: bool,
    preload: bool,
    everything: bool,
    only: tuple[str, ...],
    finished: Path | None,
) -> None:
    """Measure on a real GPU what sharing relies on.

    It needs one idle GPU and no Slurm, and changes no GPU setting. It takes about five minutes, or
    with --all about twenty. Exit status: 0 if every check passed, 1 if some could not run, 2 if one
    failed or none ran.
    """
    if only_probe and (gpu or path or preload or everything or only or finished):
        raise click.UsageError("--probe tests this job's own GPU, and takes no other option")
    if finished:
        click.echo(table(Report.read(finished)))
        return
    chosen = _named(only) or (ALL_CHECKS if everything else PRELOAD_CHECKS if preload else CHECKS)
    path = path or Path(time.strftime("colo-selftest-%Y%m%d-%H%M%S.json"))
    share_import_path()
    try:
        status = _probe() if only_probe else _test(gpu, path, chosen)
    except ColoError as error:
        click.echo(f"colo: {error}", err=True)
        status = 2
    raise SystemExit(status)


def _named(only: Sequence[str]) -> list[Check]:
    """With `kernels`, which sizes the others' work."""
    names = {name.strip() for each in only for name in each.split(",")}
    known = [check.name for check in ALL_CHECKS]
    if unknown := sorted(names.difference(known)):
        raise click.UsageError(f"there is no check {unknown[0]!r}; choose from {', '.join(known)}")
    return [check for check in ALL_CHECKS if names and check.name in {"kernels", *names}]


def _probe() -> int:
    seen, attached = probe(CUDA_WORKER, _MPS_CONTROL)
    refuse_emulated(seen.model)
    click.echo(describe(seen, attached))
    return {True: 0, None: 1, False: 2}[attached]


def _test(gpu: str | None, path: Path, chosen: Sequence[Check]) -> int:
    try:
        nvml = Nvml()
    except ColoError as error:
        raise ColoError(f"no GPU, so nothing was tested: {error}") from error
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES") if gpu is None else gpu
    device = choose(nvml, allowed)
    refuse_emulated(device.model)
    setting = Setting(nvml, device, _MPS_CONTROL, CUDA_WORKER, TRIAL_S, allowed=allowed)
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        if not set(chosen) <= set(CHECKS):
            try:
                Path(folder, "colo-preload.so").write_bytes(build_preload(None))
                setting.preload = Path(folder, "colo-preload.so")
            except ColoError as error:
                setting.no_preload = str(error)
        report = begin_report(setting)
        _save(report, path)
        click.echo(f"Testing GPU {device.index}, {device.model}, with {len(chosen)} checks.")
        for result in run_checks(setting, chosen):
            report.checks.append(result)
            _save(report, path)
            _show(result)
    counts = Counter(result.verdict for result in report.checks)
    click.echo(
        f"{counts['pass']} passed, {counts['fail']} failed, {counts['not run']} not run. "
        f"The report is in {printable(str(path))}."
    )
    return exit_status(report)


def _show(result: Result) -> None:
    verdict = click.style(f"{result.verdict:<8}", fg=_COLOURS[result.verdict])
    reason = ("\n" + " " * 22).join(textwrap.wrap(result.reason, 58, break_on_hyphens=False))
    colour = False if os.environ.get("NO_COLOR") else None
    click.echo(f"{verdict} {result.name:<12} {reason}", color=colour)


def _save(report: Report, path: Path) -> None:
    try:
        path.write_bytes(report.encode())
    except OSError as error:
        raise ColoError(
            f"cannot write {printable(str(path))} ({error.strerror}); choose another with --report"
        ) from error
