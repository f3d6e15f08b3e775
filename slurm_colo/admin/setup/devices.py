"""A pool node's GPUs for gres.conf: what its scan found, with what the site had said of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.hostlist import compress, expand


@dataclass(frozen=True)
class Device:
    model: str  # as jobs name it
    total_mib: int
    file: Path
    details: str  # its Cores, Links and Flags


def describe(
    found: Inventory, node: Pairs, lines: Sequence[Pairs], *, detected: bool
) -> tuple[list[Device], list[str]]:
    """`lines`: the node's GPUs in gres.conf. `detected`: by AutoDetect. Also returns notes."""
    declared = {
        Path(file).name: (Path(file), line) for line in lines for file in expand(line["File"])
    }
    counts = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?![^,(])", node["Gres"])
    node_type = counts[0][0] if len(counts) == 1 else None
    names = [f"nvidia{gpu.minor}" for gpu in found.gpus]
    _require_fit(found)
    count = sum(int(count) for _, count in counts) or len(names)
    if count != len(set(names)) or (declared and declared.keys() != set(names)):
        raise ColoError(
            f"Slurm's configuration gives {found.node} other GPUs than its scan, which found "
            f"{compress(sorted(names))}; scan it outside any job, or leave it out of --pool"
        )
    sites = [declared.get(name, (Path("/dev", name), Pairs())) for name in names]
    own_links = _reordered([site.items("Links") or site.items("Link") for _, site in sites])
    flags, devices = _flags(lines, detected), []
    for index, (gpu, (file, site)) in enumerate(zip(found.gpus, sites, strict=True)):
        details = {
            "Cores": site["Cores"] or _cores(gpu, found.sockets, node),
            "Links": own_links[index] if own_links else _links(found, index),
            "Flags": ",".join(flag for flag in flags if flag != "env_uuid"),
        }
        text = " ".join(f"{key}={value}" for key, value in details.items() if value)
        model = site["Type"] or node_type or _short_model(gpu.model)
        devices.append(Device(model, gpu.total_mib, file, text))
    notes = []
    if len({device.model for device in devices}) > 1:
        notes.append("has several GPU models; a --colo job may get any.")
    if not own_links and any(line["Links"] or line["Link"] for line in lines):
        notes.append("gets its Links from its scan, since yours do not give each GPU a full row.")
    if "env_uuid" in flags:
        notes.append("loses the flag env_uuid, which needs AutoDetect; see watcher.device_names.")
    return devices, [f"{found.node} {note}" for note in notes]


def _require_fit(found: Inventory) -> None:
    if any(gpu.mig for gpu in found.gpus):
        raise ColoError(f"{found.node} has MIG on; turn it off, or leave the node out of --pool")
    if reason := next((gpu.unfit for gpu in found.gpus if gpu.unfit), None):
        raise ColoError(f"{found.node} cannot share: {reason}; leave the node out of --pool")


def _flags(lines: Sequence[Pairs], detected: bool) -> list[str]:
    """A node's GPUs must agree in their flags.

    With neither AutoDetect nor a flag that chooses, Slurm gives jobs every vendor's variables.
    """
    flags = list(dict.fromkeys(flag.lower() for line in lines for flag in line.items("Flags")))
    if detected and not any(flag.endswith("_env") for flag in flags):
        flags.append("nvidia_gpu_env")
    return flags


def _short_model(name: str) -> str:
    """NVIDIA A100-SXM4-80GB is a100."""
    words = re.findall(r"[a-z0-9]+", name.lower()) or ["gpu"]
    return str(next((word for word in words if not word.isalpha()), words[-1]))


def _cores(gpu: Gpu, sockets: int, node: Pairs) -> str:
    """Whole sockets, as slurm.conf declares them: newer Slurm drains a node for anything else."""
    declared = node["Sockets"] or node["SocketsPerBoard"]
    if declared != str(sockets) or not node["CoresPerSocket"].isdecimal():
        return ""
    each = int(node["CoresPerSocket"])
    return ",".join(f"{socket * each}-{(socket + 1) * each - 1}" for socket in gpu.sockets)


def _reordered(rows: Sequence[list[str]]) -> list[str]:
    """The site's Links, with the columns in the order of the rows. -1 marks a row's own column."""
    if not all(len(row) == len(rows) and "-1" in row for row in rows):
        return []
    columns = [row.index("-1") for row in rows]
    if len(set(columns)) < len(rows):
        return []
    return [",".join(row[column] for column in columns) for row in rows]


def _links(found: Inventory, index: int) -> str:
    if not any(gpu.links for gpu in found.gpus):
        return ""
    counts = found.gpus[index].links or [0] * len(found.gpus)
    return ",".join("-1" if other == index else str(count) for other, count in enumerate(counts))
