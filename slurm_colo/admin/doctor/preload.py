"""Whether the preload is installed on this node, and has been tried on its driver."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, broken, ok, warning
from slurm_colo.admin.selftest.run import PRELOAD_CHECKS, Report, driver_version
from slurm_colo.admin.setup.preload import is_current


def preload(facts: Facts) -> Iterator[Finding]:
    settings = facts.settings()
    if not settings.watcher.preload:
        raise UnknownError("watcher.preload is off")
    facts.gpu_node()
    host, library, driver = facts.host(), settings.setup.preload_path, driver_version()
    folder = host.colo_toml.parent
    if not is_current(host.tree.read(library)):
        message = f"{library} is missing, or of another slurm-colo version"
        yield broken(message, "run `colo setup` again on this host")
    elif report := passing_report(folder, driver):
        yield ok(f"{report} shows that it works with driver {driver}")
    else:
        report = folder / f"colo-selftest-{driver or 'DRIVER'}.json"
        yield warning(
            f"the preload is on, but no report in {folder} shows that it works with this driver",
            f"run `colo selftest --preload --report {report}`",
        )


def passing_report(folder: Path, driver: str | None) -> Path | None:
    needed = {check.name for check in PRELOAD_CHECKS if not check.optional}
    for path in sorted(folder.glob("colo-selftest*.json")):
        with suppress(OSError, msgspec.MsgspecError):
            report = msgspec.json.decode(path.read_bytes(), type=Report)
            passed = {result.name for result in report.checks if result.verdict == "pass"}
            sound = needed <= passed and report.exit_status() == 0
            if sound and driver and report.versions.get("driver") == driver:
                return path
    return None
