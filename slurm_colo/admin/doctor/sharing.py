"""Checks of what MPS and GPU numbers need from the site."""

from collections.abc import Iterable, Iterator

from slurm_colo.admin.doctor.facts import Facts, UnknownError
from slurm_colo.admin.doctor.finding import Finding, ok, warning
from slurm_colo.admin.setup import hazards


def _findings(found: Iterable[hazards.Hazard], otherwise: str) -> Iterator[Finding]:
    yield from [warning(*hazard) for hazard in found] or [ok(otherwise)]


def shared_memory(facts: Facts) -> Iterator[Finding]:
    nodes = [found.node for found in facts.scans()]
    _, found = hazards.private_shm(facts.host().tree, facts.slurm_conf(), nodes)
    return _findings(found, "jobs see the /dev/shm that their MPS server uses")


def remove_ipc(facts: Facts) -> Iterator[Finding]:
    if facts.gpu_node() not in (found.node for found in facts.scans()):
        raise UnknownError("this node does not share")
    return _findings(hazards.ipc_removed(), "a logout leaves the MPS server's files in /dev/shm")


def pipe_path(facts: Facts) -> Iterator[Finding]:
    run_dir = facts.settings().watcher.run_dir
    return _findings(hazards.long_pipes(run_dir, facts.scans()), f"{run_dir} is short enough")


def device_names(facts: Facts) -> Iterator[Finding]:
    facts.partition()
    settings, tree, slurm = facts.settings(), facts.host().tree, facts.slurm_conf()
    if settings.watcher.device_names == "uuids":
        state = "UUIDs, which DeepSpeed and older vLLM refuse; see watcher.device_names"
    elif hazards.devices_constrained(tree, slurm):
        state = "numbers, and ConstrainDevices keeps each job to its own GPUs"
    else:
        state = (
            "numbers without ConstrainDevices, so an MPS server takes a little memory on the GPUs "
            "numbered below its own; ConstrainDevices=yes in cgroup.conf avoids that"
        )
    return _findings(hazards.stray_numbers(tree, slurm, settings), state)
