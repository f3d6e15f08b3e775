"""Whether the preload is installed on this node, and has been tried on its driver."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, broken, ok, warning
from slurm_colo.admin.setup.preload import is_current
from slurm_colo.gpu.nvml import Nvml
from slurm_colo.gpu.report import SWAP_PROOF, Report, library_version, proof_path
from slurm_colo.model import ColoError


def preload(facts: Facts) -> Iterator[Finding]:
    settings = facts.settings()
    if not settings.watcher.preload:
        raise UnknownError("watcher.preload is off")
    facts.gpu_node()
    library = settings.setup.preload_path
    if not is_current(facts.host().tree.read(library)):
        message = f"{library} is missing, or of another slurm-colo version"
        yield broken(message, "run `colo setup` again on this host")
    else:
        yield proof(
            settings.watcher.spool_dir,
            Nvml().driver,
            library,
            swaps=bool(settings.watcher.swap_mib),
        )


def proof(spool_dir: str, driver: str | None, library: Path, *, swaps: bool = False) -> Finding:
    for path in sorted(Path(spool_dir).glob(proof_path("", "*").name)):
        with suppress(ColoError, OSError):
            if not (report := Report.read(path)).is_of(driver, library_version(library)):
                continue
            if objection := report.objection():
                return warning(f"the preload is not used: {objection}", f"send us {path}")
            if swaps and (objection := report.objection(SWAP_PROOF)):
                return warning(f"no job is swapped: {objection}", f"send us {path}")
            return ok(f"{path} shows that it works with driver {driver}")
    return warning(
        f"the preload is not used until it has been tried with driver {driver}",
        "the watcher tries it as soon as a GPU is idle",
    )
