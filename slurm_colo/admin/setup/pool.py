"""The edits to slurm.conf and gres.conf that make a pool of some nodes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from slurm_colo.admin.setup.conffile import Conf, Pairs
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError
from slurm_colo.slurm.hostlist import compress, expand
from slurm_colo.slurm.records import SHARDS_PER_GPU

_GPU_GRES = ("gpu", "shard", "mps")
_ONE_PER_NODE = ("NodeName", "NodeHostname", "NodeAddr", "BcastAddr", "Port")
_NOT_FOR_SHARING = ("OverSubscribe", "Shared", "ExclusiveUser", "DefMemPerGPU", "DefCpuPerGPU")


def nodes(slurm: Conf) -> dict[str, Pairs]:
    """Each node's line, which it may share with others."""
    return {
        name: values
        for _, values in slurm.records("NodeName")
        for name in expand(values["NodeName"])
    }


def has_gpus(node: Pairs) -> bool:
    return any(item.partition(":")[0] == "gpu" for item in node.items("Gres"))


def gpu_types(node: Pairs) -> set[str]:
    return set(re.findall(r"(?:^|,)gpu:([^:,]+):\d", node["Gres"]))


def _only(line: Pairs, names: Collection[str]) -> Pairs:
    """A NodeName line for some of its nodes."""
    places = [place for place, name in enumerate(expand(line["NodeName"])) if name in names]
    changes = {}
    for key in _ONE_PER_NODE:
        text = line[key]
        values = expand(f"[{text}]" if key == "Port" and text[:1].isdecimal() else text)
        if len(values) > max(1, *places):
            changes[key] = compress(values[place] for place in places)
    return line.changed(changes)


def _features(node: Pairs) -> list[str]:
    return node.items("Features") or node.items("Feature")


@dataclass(frozen=True)
class _Device:
    model: str  # as jobs name it
    total_mib: int
    file: Path
    affinity: str  # its Cores and Links


class Pool:
    def __init__(self, slurm: Conf, gres: Conf, inventories: Mapping[str, Inventory]) -> None:
        self._slurm, self._gres, self._nodes = slurm, gres, nodes(slurm)
        self.notes: list[str] = []
        self._gpu_lines = defaultdict(list)  # of gres.conf, by node
        for line in gres.lines:
            for name in self._served_by(line.pairs) if line.pairs["Name"] == "gpu" else ():
                self._gpu_lines[name].append(line.pairs)
        self._devices = {name: self._describe(found) for name, found in inventories.items()}

    @property
    def gpu_mib(self) -> dict[str, int]:
        """The largest GPU of each model."""
        devices = [device for devices in self._devices.values() for device in devices]
        return {d.model: d.total_mib for d in sorted(devices, key=lambda d: d.total_mib)}

    @property
    def models(self) -> dict[str, set[str]]:
        return {name: {d.model for d in devices} for name, devices in self._devices.items()}

    def write(self, partition: str, mixed: bool) -> None:
        self._slurm.add_to("GresTypes", "gpu", "shard")
        if "slurmdbd" in self._slurm["AccountingStorageType"]:  # without it, slurmctld would stop
            self._slurm.add_to("AccountingStorageTRES", "gres/shard")
        self._write_partitions(partition, mixed)
        self._write_nodes(mixed)
        self._write_gres()

    def _describe(self, found: Inventory) -> list[_Device]:
        node = self._nodes[found.node]
        if any(gpu.mig for gpu in found.gpus):
            raise ColoError(
                f"{found.node} has MIG on; turn it off, or leave the node out of --pool"
            )
        declared = {
            Path(file).name: (Path(file), line)
            for line in self._gpu_lines[found.node]
            for file in expand(line["File"])
        }
        counts = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?![^,(])", node["Gres"])
        node_type = counts[0][0] if len(counts) == 1 else None
        count = sum(int(count) for _, count in counts) or len(found.gpus)
        names = {f"nvidia{gpu.minor}" for gpu in found.gpus}
        if count != len(names) or (declared and declared.keys() != names):
            raise ColoError(
                f"Slurm's configuration gives {found.node} other GPUs than its scan, which found "
                f"{compress(sorted(names))}; scan it outside any job, or leave it out of --pool"
            )
        devices = []
        for index, gpu in enumerate(found.gpus):
            name = f"nvidia{gpu.minor}"
            file, site = declared.get(name, (Path("/dev", name), Pairs()))
            cores = site["Cores"] or _cores(gpu, found.sockets, node)
            affinity = {"Cores": cores or None, "Links": _links(found, index) or None}
            model = site["Type"] or node_type or _short_model(gpu.model)
            devices.append(_Device(model, gpu.total_mib, file, str(Pairs().changed(affinity))))
        if len({device.model for device in devices}) > 1:
            self.notes.append(f"{found.node} has several GPU models; a --colo job may get any.")
        return devices

    def _served_by(self, gres_line: Pairs) -> list[str]:
        if "NodeName" in gres_line:
            return expand(gres_line["NodeName"])
        return [name for name, node in self._nodes.items() if has_gpus(node)]

    def _outside(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name not in self._devices]

    def _write_nodes(self, mixed: bool) -> None:
        for line, values in self._slurm.records("NodeName"):
            names = expand(values["NodeName"])
            rest = self._outside(names)
            alike = defaultdict(list)
            for name in filter(self._devices.__contains__, names):
                alike[self._retyped(values, self._devices[name])].append(name)
            key = "Feature" if "Feature" in values else "Features"
            # Once requests for these models ask for a feature, other nodes need it too.
            lacking = sorted(gpu_types(values) & self.gpu_mib.keys() - set(_features(values)))
            named = {key: ",".join([*_features(values), *lacking])} if mixed and lacking else {}
            if alike or named:
                line.replace(*([_only(line.pairs, rest).changed(named)] if rest else []))
            for (gres, features), group in alike.items():
                line.follow_with(_only(line.pairs, group).changed({"Gres": gres, key: features}))

    @staticmethod
    def _retyped(node: Pairs, devices: list[_Device]) -> tuple[str, str]:
        """Its Gres and Features. A GPU's type now numbers it, so its model becomes a feature."""
        gres = [f"gpu:g{n}:1,shard:g{n}:{SHARDS_PER_GPU}" for n in range(len(devices))]
        gres += [item for item in node.items("Gres") if item.partition(":")[0] not in _GPU_GRES]
        features = dict.fromkeys([*_features(node), *(device.model for device in devices)])
        return ",".join(gres), ",".join(features)

    def _write_gres(self) -> None:
        for line in self._gres.lines:
            pairs = line.pairs
            detects = "AutoDetect" in pairs and "NodeName" in pairs and "Name" not in pairs
            if pairs["Name"] in _GPU_GRES or detects:
                rest = self._outside(served := self._served_by(pairs))
                if rest != served:
                    narrowed = f"NodeName={compress(rest)} {pairs.changed({'NodeName': None})}"
                    line.replace(*([narrowed] if rest else []))
        if self._gres["AutoDetect"]:  # it would ignore GPUs whose type is not their model
            self._gres.append(f"NodeName={compress(self._devices)} AutoDetect=off")
        alike = defaultdict(list)
        for name, devices in self._devices.items():
            for n, device in enumerate(devices):
                alike[f"Name=gpu Type=g{n} File={device.file} {device.affinity}"].append(name)
                shards = f"Name=shard Type=g{n} Count={SHARDS_PER_GPU} File={device.file}"
                alike[shards].append(name)
        # Slurm numbers a node's GPUs in the order of their lines.
        for text in sorted(alike, key=lambda text: int(Pairs(text)["Type"][1:])):
            self._gres.append(f"NodeName={compress(alike[text])} {text.rstrip()}")

    def _members(self, hostlist: str) -> list[str]:
        sets = {line.pairs["NodeSet"]: line.pairs for line in self._slurm.lines}
        names: list[str] = []
        for name in expand(hostlist):
            if name.upper() == "ALL":
                names += self._nodes
            elif name in sets:
                feature = sets[name]["Feature"]
                names += self._members(sets[name]["Nodes"])
                names += [name for name, node in self._nodes.items() if feature in _features(node)]
            else:
                names.append(name)
        return list(dict.fromkeys(names))

    def _write_partitions(self, partition: str, mixed: bool) -> None:
        pool, former, defined = compress(self._devices), [], False
        for line, values in self._slurm.records("PartitionName"):
            name, members = values["PartitionName"], self._members(values["Nodes"])
            rest = self._outside(members)
            if name == partition:
                defined = True
                if set(members) != set(self._devices):
                    raise ColoError(
                        f"partition {name} exists with other nodes than {pool}; give it the "
                        "pool's nodes, or name another with --partition"
                    )
            elif rest != members:
                former.append((line, values))
                if not mixed:
                    line.replace(line.pairs.changed({"Nodes": compress(rest)}))
                if not (rest or mixed):
                    self.notes.append(f"Partition {name} is left with no nodes.")
        ours = {"PartitionName": partition, "Nodes": pool, "Default": "NO"}
        if defined:
            return
        if not former:
            self._slurm.append(Pairs().changed(ours))
            return
        # Whoever could not use these nodes before must not reach them through the pool.
        line, values = former[0]
        limits = line.pairs.changed(dict.fromkeys(_NOT_FOR_SHARING)).changed(ours)
        if values["OverSubscribe"].upper() == "EXCLUSIVE":
            limits = limits.changed({"OverSubscribe": "NO"})
        line.follow_with(limits.changed(_shard_billing(values["TRESBillingWeights"])))
        self.notes.append(
            f"Partition {partition} copies the limits and access of {values['PartitionName']}."
        )


def _shard_billing(weights: str) -> dict[str, str]:
    match = re.search(r"gres/gpu=(\d*\.?\d+)", weights, re.I)
    if not match or "gres/shard" in weights.lower():
        return {}
    return {"TRESBillingWeights": f"{weights},GRES/shard={float(match[1]) / SHARDS_PER_GPU:g}"}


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


def _links(found: Inventory, index: int) -> str:
    if not any(gpu.links for gpu in found.gpus):
        return ""
    counts = found.gpus[index].links or [0] * len(found.gpus)
    return ",".join("-1" if other == index else str(count) for other, count in enumerate(counts))
