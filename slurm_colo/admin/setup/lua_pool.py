"""What the Lua files are told about the pool."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.pool import Pool
from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.hostlist import compress
from slurm_colo.slurm.release import Release


def fields(slurm: Conf, pool: Pool, partition: str, settings: Settings, release: Release) -> str:
    """Of the table that colo.lua takes."""
    mixed, per_gpu = settings.slurm.mixed, {"": _per_gpu(slurm)}
    for _, values in slurm.records("PartitionName"):
        per_gpu[values["PartitionName"]] = _per_gpu(values)
    known = per_gpu.keys() - {"", "DEFAULT", partition}
    if unknown := [name for name in settings.slurm.share_by_default if name not in known]:
        raise ColoError(
            f"slurm.share_by_default in colo.toml names {unknown[0]!r}, which is not an ordinary "
            f"partition in slurm.conf; choose among {', '.join(sorted(known))}"
        )
    table = {
        "partition": partition,
        "gres_prefix": "gres/" if release >= (23, 11) else "gres:",
        "hosts": compress(pool.devices),
        "state_dir": str(Path(settings.history.path).parent),
        "gpu_mib": dict(sorted(pool.gpu_mib.items())),
        "gpus_per_node": max(map(len, pool.devices.values())),
        "per_gpu": {name: defaults for name, defaults in per_gpu.items() if defaults},
        "mixed": mixed or None,
        "unlike": pool.unlike if mixed else None,
        "slo_users": settings.access.slo_users,
        "by_default": settings.slurm.share_by_default or None,
    }
    lines = [f"{key} = {_lua(value)}," for key, value in table.items() if value is not None]
    nodes = [f"    [{_lua(name)}] = {_lua(_node(pool, name))}," for name in pool.devices]
    return "\n    ".join([*lines, "nodes = {", *nodes, "},"])


def _per_gpu(values: Conf | Pairs) -> dict[str, int]:
    given = {"cpus": values["DefCpuPerGPU"], "mem_mib": values["DefMemPerGPU"]}
    return {key: int(text) for key, text in given.items() if text.isdecimal()}


def _node(pool: Pool, name: str) -> dict[str, object]:
    number = pool.nodes[name].number
    sockets = number("SocketsPerBoard") * (number("Boards") or 1) or number("Sockets")
    layout = [sockets, number("CoresPerSocket"), number("ThreadsPerCore")]
    known = {
        "cpus": number("CPUs", "Procs") or (any(layout) and math.prod(filter(None, layout))),
        "mem_mib": max(0, number("RealMemory") - number("MemSpecLimit")),
        "gpus": len(pool.devices[name]),
        "features": pool.features(name),
    }
    return {key: value for key, value in known.items() if value}


def _lua(value: object) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):03}", value) + '"'
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'[{_lua(key)}] = {_lua(each)}' for key, each in value.items())} }}"
    if isinstance(value, Iterable):
        return f"{{ {', '.join(map(_lua, value))} }}"
    return str(value).lower()
