"""Settings of the site that would harm sharing. Setup tells of them, and doctor warns."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.tree import Tree
from slurm_colo.config import Settings
from slurm_colo.gpu.inventory import Inventory
from slurm_colo.gpu.mps import MAX_DIRECTORY_BYTES
from slurm_colo.model import ColoError
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.hostlist import compress, expand

_SHM = "/dev/shm"
_SYSTEMD = Path("/run/systemd/system")  # exists only where systemd has booted the host
_LARGEST_UID = 2**32 - 2


class Hazard(NamedTuple):
    fault: str
    fix: str

    def __str__(self) -> str:
        return f"Warning: {self.fault}; {self.fix}."


def private_shm(tree: Tree, slurm: Conf, nodes: Collection[str]) -> tuple[list[str], list[Hazard]]:
    """The nodes on which a job has a /dev/shm of its own, where it cannot meet its MPS server."""
    plugin, private, fix = slurm["NamespaceType"] or slurm["JobContainerType"], [], ""
    if plugin.endswith("tmpfs"):
        conf = Conf(tree, slurm.path.with_name("job_container.conf"))
        private = [node for node in nodes if _tmpfs_hides_shm(conf, node)]
        fix = "in job_container.conf, give them Dirs=/tmp (Slurm 23.02 or later) or BasePath=none"
    elif plugin.endswith("linux"):
        text = tree.text(slurm.path.with_name("namespace.yaml")) or ""
        private = list(nodes) if _namespace_hides_shm(text) else []
        fix = f"in namespace.yaml, set dirs to a list without {_SHM}"
    fault = f"{plugin} gives each job on {compress(private)} its own {_SHM}, where MPS cannot work"
    hazard = Hazard(f"{fault}, so each job there has its GPUs alone", f"{fix}, and run setup again")
    return private, [hazard] * bool(private)


def _tmpfs_hides_shm(conf: Conf, node: str) -> bool:
    everywhere = [line.text for line in conf.lines if "NodeName" not in line.pairs]
    own = [line.text for line in conf.lines if node in expand(line.pairs["NodeName"])]
    values = Pairs(" ".join(everywhere + own))
    return values["BasePath"].lower() != "none" and _SHM in (values["Dirs"] or _SHM)


def _namespace_hides_shm(yaml: str) -> bool:
    """On any node: the file names /dev/shm, or nowhere replaces the default list, which has it."""
    text = re.sub(r"#.*", "", yaml)
    return _SHM in text or not re.search(r"\b(dirs|dir_confs)\s*:", text)


def ipc_removed() -> Iterator[Hazard]:
    """On this host. The default differs between distributions, so logind is asked."""
    if not _SYSTEMD.exists():
        return
    logind = "org.freedesktop.login1"
    query = "org.freedesktop.DBus.Properties", "Get", "ss", f"{logind}.Manager", "RemoveIPC"
    try:
        answer = run("busctl", "--auto-start=no", "call", logind, "/org/freedesktop/login1", *query)
    except ColoError:  # no logind runs
        return
    if "true" in answer:
        yield Hazard(
            f"when a user logs out of this node, logind deletes their MPS server's files in {_SHM}",
            "after `colo setup --apply`, which sets RemoveIPC=no, restart systemd-logind",
        )


def pipe_excess_bytes(run_dir: str, node: str, gpus: int) -> int:
    """By how much the longest folder that the watcher can give an MPS daemon is too long."""
    name = f"{'_'.join(map(str, range(gpus)))}.1-{_LARGEST_UID}"
    return max(0, len(os.fsencode(Path(run_dir, node, "mps", name))) - MAX_DIRECTORY_BYTES)


def long_pipes(run_dir: str, pool: Iterable[Inventory]) -> Iterator[Hazard]:
    if excess := max(pipe_excess_bytes(run_dir, found.node, len(found.gpus)) for found in pool):
        yield Hazard(
            f"MPS cannot start for some jobs, since its folder under {run_dir} would have more "
            f"than {MAX_DIRECTORY_BYTES} bytes",
            f"shorten watcher.run_dir by {excess} bytes",
        )


def devices_constrained(tree: Tree, slurm: Conf) -> bool:
    cgroup = Conf(tree, slurm.path.with_name("cgroup.conf"))
    return "cgroup" in slurm["TaskPlugin"] and cgroup["ConstrainDevices"].lower() in ("yes", "true")


def stray_numbers(tree: Tree, slurm: Conf, settings: Settings) -> Iterator[Hazard]:
    numbers = settings.watcher.device_names == "numbers"
    if numbers and settings.slurm.mixed and not devices_constrained(tree, slurm):
        yield Hazard(
            "GPUs are named by number on mixed nodes without ConstrainDevices, so a job that "
            "loses MPS can open another job's GPU until the watcher kills its process",
            "set ConstrainDevices=yes in cgroup.conf with TaskPlugin=task/cgroup, or "
            'watcher.device_names = "uuids"',
        )


def site_notes(slurm: Conf) -> Iterator[str]:
    """What the toolkit does not take over from Slurm's own arrangements."""
    hosts = [line.pairs.items("SlurmctldHost") for line in slurm.lines]
    if sum(map(len, hosts)) > 1 or slurm["BackupController"]:
        yield (
            "The dispatcher runs on the first controller only, and does not fail over. If you "
            "share GPUs, enable colo-restore.timer on the backup too: it gives waiting jobs whole "
            "GPUs while the first is down."
        )
    if slurm["AuthType"].removeprefix("auth/") not in ("", "munge"):
        yield (
            f"Slurm uses {slurm['AuthType']}, but our services sign their messages with munge. "
            "Run munged, with one key, on the controller, the GPU nodes and the login hosts."
        )
