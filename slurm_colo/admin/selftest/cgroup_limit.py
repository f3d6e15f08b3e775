"""Whether the driver limits GPU memory by cgroup, which could cap a job without the preload."""

import os
from contextlib import suppress
from pathlib import Path

import pynvml

from slurm_colo.admin.selftest.checks import LIMIT_MIB, fill
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.model import ColoError

_FIRST_DRIVER = 615
_ROOT = Path("/sys/fs/cgroup")


def _own_cgroup(lab: Lab) -> Path:
    group = _ROOT / f"colo-selftest-{os.getpid()}"
    try:
        lab.note(f"cgroup controllers: {(_ROOT / 'cgroup.subtree_control').read_text().strip()}")
        group.mkdir()
    except OSError as error:
        raise NotRunError(f"it needs root, and cgroup v2 to write to ({error})") from error

    @lab.callback
    def remove() -> None:
        with suppress(OSError):
            group.rmdir()

    return group


def cgroup_limit(lab: Lab) -> str:
    driver = lab.setting.nvml.driver
    if not driver or int(driver.partition(".")[0]) < _FIRST_DRIVER:
        raise NotRunError(f"limits by cgroup need driver {_FIRST_DRIVER}; this is {driver}")
    group, limit = _own_cgroup(lab), LIMIT_MIB << 20
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(lab.setting.device.uuid)
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(group), limit, limit)
        pynvml.nvmlDeviceSetMemoryLimits_v1(handle, limits)
    except (pynvml.NVMLError, AttributeError) as error:
        raise NotRunError(f"NVML sets no limit for {group} ({error})") from error
    prefix = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(group)]
    first, second = lab.plain_client(prefix), lab.plain_client(prefix)
    free_mib, total_mib = first.ask("memory")
    taken_mib = fill(first, "allocate") + fill(second, "allocate")
    lab.figures.update(
        limit_mib=LIMIT_MIB, allocated_mib=taken_mib, free_mib=free_mib, total_mib=total_mib
    )
    text = f"under a cgroup's limit of {LIMIT_MIB} MiB, two processes allocated {taken_mib} MiB"
    if taken_mib > LIMIT_MIB:
        raise ColoError(f"{text}, so the limit does not hold")
    return f"{text}, and saw {free_mib} MiB free of {total_mib}"
