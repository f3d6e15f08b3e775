"""Checks of a GPU node, made on that node."""

import shutil
from collections.abc import Callable, Iterator

from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, broken, ok, warning
from slurm_colo.gpu.inventory import Gpu


def _shared(facts: Facts) -> tuple[Gpu, ...]:
    """This node's GPUs as setup was told of them. None, outside the pool."""
    record, node = facts.host().record, facts.gpu_node()
    return next((found.gpus for found in (record.pool if record else ()) if found.node == node), ())


def _require_pool(facts: Facts) -> None:
    if not _shared(facts):
        raise UnknownError("this node does not share")


def _numbers(facts: Facts, test: Callable[[Gpu], bool]) -> str:
    return ",".join(str(index) for index, gpu in enumerate(facts.gpus().gpus) if test(gpu))


def nvml(facts: Facts) -> Iterator[Finding]:
    facts.gpu_node()
    gpus = facts.gpus().gpus
    then, now = ([(gpu.minor, gpu.model) for gpu in each] for each in (_shared(facts), gpus))
    rescan = "outside any job, run `colo setup --scan`, and give that to `colo setup --gpus`"
    if then and then != now:
        message = "the GPUs, or their device files, are not those that setup wrote into gres.conf"
        yield broken(message, rescan)
    elif then and (reason := next((gpu.unfit for gpu in gpus if gpu.unfit), None)):
        yield broken(f"this node cannot share: {reason}", "take it out of `colo setup --pool`")
    elif any(old.total_mib > new.total_mib for old, new in zip(_shared(facts), gpus, strict=False)):
        yield warning("setup counts more GPU memory than the driver leaves to jobs", rescan)
    else:
        yield ok(f"{len(gpus)} GPUs: {', '.join(sorted({gpu.model for gpu in gpus}))}")


def mps(facts: Facts) -> Iterator[Finding]:
    _require_pool(facts)
    program = facts.settings().watcher.mps_control
    if found := shutil.which(program):
        yield ok(f"{found} is installed; `colo selftest` proves it on a GPU")
    else:
        message = f"{program} is not installed, so sharing jobs run without limits"
        yield broken(message, "install the driver's compute utilities, or set watcher.mps_control")


def compute_mode(facts: Facts) -> Iterator[Finding]:
    _require_pool(facts)
    if numbers := _numbers(facts, lambda gpu: gpu.exclusive):
        message = f"GPU {numbers} is not in DEFAULT mode, so a second user's job would fail there"
        yield broken(message, f"run `nvidia-smi -i {numbers} -c DEFAULT`, at each boot too")
    else:
        yield ok("DEFAULT on every GPU")


def mig(facts: Facts) -> Iterator[Finding]:
    facts.gpu_node()
    if numbers := _numbers(facts, lambda gpu: gpu.mig):
        level = broken if _shared(facts) else warning
        message = f"GPU {numbers} has MIG on, so it can be neither measured nor shared"
        yield level(message, f"drain the node and run `nvidia-smi -i {numbers} -mig 0`")
    else:
        yield ok("off on every GPU")
