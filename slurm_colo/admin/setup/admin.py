"""Setup's dealings with the live cluster and its admin: what is meant, safe, and left to do."""

import re
import shutil
import socket
from collections.abc import Collection, Sequence
from pathlib import Path

from slurm_colo.admin.setup import pool
from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.plan import Host, is_cache, slurm_conf_path
from slurm_colo.admin.setup.record import record_path
from slurm_colo.admin.setup.tree import Tree
from slurm_colo.config import settings_path
from slurm_colo.gpu.inventory import Inventory, scan
from slurm_colo.model import ColoError
from slurm_colo.slurm.cluster import Cluster, bills
from slurm_colo.slurm.commands import read_config, run
from slurm_colo.slurm.hostlist import compress, expand
from slurm_colo.slurm.release import read_release


def this_host(destdir: Path | None = None) -> Host:
    scontrol = shutil.which("scontrol")
    if not scontrol:
        raise ColoError("scontrol is not on PATH; run this on a host of the Slurm cluster")
    release = read_release(run("scontrol", "--version"))
    commands = Path(scontrol).absolute().parent
    conf, cached = slurm_conf_path(), {}
    if is_cache(cache := conf.parent):
        conf = _controllers_conf()
        cached = {conf.with_name(file.name): file for file in cache.glob("*")}
        cached[conf] = cache / "slurm.conf"
    return Host(conf, settings_path().absolute(), commands, release, Tree(destdir, cached))


def _controllers_conf() -> Path:
    """Our files lie beside it, at the same paths on every host."""
    try:
        return Path(read_config()["slurm_conf"])
    except ColoError as error:
        raise ColoError(f"{error}; this host is configless, so start slurmctld first") from error


def require_controllers_choice(host: Host, *, chooses: bool) -> None:
    """A configless host can only follow what setup has done on the controller."""
    if chooses:
        raise ColoError(
            "this host is configless, so Slurm's files cannot be changed here; give these options "
            "on the controller, and run a plain `colo setup` here"
        )
    require_record(host)


def require_record(host: Host) -> None:
    if not host.record or host.tree.read(host.colo_toml) is None:
        raise ColoError(
            "this host does not know how the controller was set up; copy "
            f"{host.colo_toml} and {record_path(host.slurm_conf)} from there, and run this again"
        )


def short_hostname() -> str:
    return socket.gethostname().partition(".")[0]


def choose_pool(
    hostlist: str, slurm: Conf, scans: Sequence[Inventory], node: str
) -> list[Inventory]:
    """A later scan of a node counts over an earlier one. This host, `node`, needs none."""
    names, known = list(dict.fromkeys(expand(hostlist))), pool.nodes(slurm)
    if strangers := [name for name in names if name not in known]:
        raise ColoError(f"{slurm.path} has no node {compress(strangers)}; check --pool with sinfo")
    if not names:
        raise ColoError("--pool names no node; write a list such as --pool gpu[01-04]")
    found = {inventory.node: inventory for inventory in scans}
    if node in names and node not in found:
        found[node] = scan(node)
    if unseen := compress(name for name in names if name not in found):
        raise ColoError(
            f"the GPUs of {unseen} are not known yet; run `colo setup --scan` on each, as in "
            f"`pdsh -w '{unseen}' colo setup --scan >gpus.json`, and add --gpus gpus.json"
        )
    return [found[name] for name in names]


def live_pool() -> set[str]:
    """The nodes that slurmctld shares now, whatever the files say."""
    return {node.name for node in Cluster().nodes()}


def unbilled() -> set[str]:
    """The nodes that share, and have yet to get the gres by which shared jobs are billed."""
    config = read_config()
    lacking = "slurmdbd" in config.get("accountingstoragetype", "") and not bills(config)
    return live_pool() if lacking else set()


def runs_our_scripts() -> bool:
    try:
        return any(re.search("colo-(prolog|epilog)", value) for value in read_config().values())
    except ColoError:
        return True  # the nodes may be up without slurmctld


def require_idle(nodes: Collection[str]) -> None:
    """Slurm would lose track of a running job's GPUs if they were renamed under it."""
    hostlist = compress(sorted(nodes))
    if nodes and (jobs := run("squeue", "-ah", "-o", "%i", "-w", hostlist).split()):
        raise ColoError(
            f"the GPUs of {hostlist} would change under running jobs ({', '.join(jobs[:5])}); "
            f"run `scontrol update NodeName={hostlist} State=DRAIN Reason=colo`, let the jobs "
            "end, and run this again"
        )


def require_empty() -> None:
    """Slurm would end the jobs of a partition that goes, and strand those that ask for shards."""
    if jobs := [job.job_id for job in Cluster().jobs()]:
        raise ColoError(
            f"jobs hold or await shared GPUs ({', '.join(jobs[:5])}), and no file changed; "
            "let them end, and run this again"
        )


def closing_steps(host: Host, *, installed: bool, sharing: bool, node_only: bool) -> list[str]:
    if host.tree.cached or node_only:
        return ["Go on with the steps that setup printed on the controller."]
    copy = "Give every node and login host the same files, or run this command on each."
    if installed and host.read_slurm().lists("SlurmctldParameters", "enable_configless"):
        copy = (
            f"Copy {host.colo_toml} and {record_path(host.slurm_conf)} to every node and login "
            "host, and run `colo setup --node-only --apply` on each."
        )
    restart = "Restart slurmctld, then slurmd on every node, and resume any node that you drained."
    if not installed:
        return [
            copy,
            restart,
            "Disable and stop colo-dispatcher, colo-watcher and colo-restore.timer.",
        ]
    start = "systemctl enable {0} && systemctl restart {0}"
    return [
        copy,
        restart,
        "On the controller: " + start.format("colo-dispatcher" + " colo-restore.timer" * sharing),
        "On each GPU node: " + start.format("colo-watcher"),
        "Run `colo doctor` on the controller and on a GPU node.",
    ]
