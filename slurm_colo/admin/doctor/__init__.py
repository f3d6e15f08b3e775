"""Checks an installation, and gives the fix for each fault. It changes nothing."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from slurm_colo.admin.doctor import billing, cluster, node, preload, services, sharing
from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, failure, skipped
from slurm_colo.model import ColoError

# A fault is reported by the first check that meets it, so each fact's own check comes first.
CHECKS: dict[str, Callable[[Facts], Iterable[Finding]]] = {
    "settings": services.settings,
    "munge": services.munge_works,
    "slurm-version": cluster.version,
    "slurm-settings": cluster.slurm_settings,
    "pool": cluster.pool,
    "prolog-epilog": cluster.scripts,
    "plugin": cluster.spank_plugin,
    "job-submit": cluster.job_submit,
    "cli-filter": cluster.cli_filter,
    "default-memory": cluster.default_memory,
    "gpu-limits": billing.billing,
    "shared-memory": sharing.shared_memory,
    "pipe-path": sharing.pipe_path,
    "device-names": sharing.device_names,
    "files": services.files,
    "ownership": services.ownership,
    "dispatcher": services.dispatcher,
    "address": services.dispatcher_settings,
    "watchers": services.watchers,
    "database": services.database,
    "nvml": node.nvml,
    "mps": node.mps,
    "remove-ipc": sharing.remove_ipc,
    "compute-mode": node.compute_mode,
    "mig": node.mig,
    "preload": preload.preload,
}


def examine(facts: Facts) -> Iterator[Finding]:
    for name, check in CHECKS.items():
        try:
            findings = list(check(facts))
        except UnknownError as error:
            findings = [skipped(str(error))]
        except (ColoError, OSError) as error:
            findings = [failure(error)]
        yield from (replace(finding, check=name) for finding in findings)
