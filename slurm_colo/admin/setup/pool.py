"""The edits to slurm.conf and gres.conf that make a pool of some nodes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from slurm_colo.admin.setup import partitions
from slurm_colo.admin.setup.conffile import Conf, Pairs
from slurm_colo.admin.setup.devices import Device, describe
from slurm_colo.gpu.inventory import Inventory
from slurm_colo.model import ColoError
from slurm_colo.slurm.hostlist import compress, expand
from slurm_colo.slurm.records import SHARDS_PER_GPU

_GPU_GRES = ("gpu", "shard", "mps")
_ONE_PER_NODE = ("NodeName", "NodeHostname", "NodeAddr", "BcastAddr", "Port")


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


class Pool:
    def __init__(self, slurm: Conf, gres: Conf, inventories: Mapping[str, Inventory]) -> None:
        self._slurm, self._gres, self.nodes = slurm, gres, nodes(slurm)
        self.notes: list[str] = []
        self.copied_partition = ""
        self._gpu_lines = defaultdict(list)  # of gres.conf, by node
        for line in gres.lines:
            for name in self._served_by(line.pairs) if line.pairs["Name"] == "gpu" else ():
                self._gpu_lines[name].append(line.pairs)
        self.devices = {name: self._describe(found) for name, found in inventories.items()}

    @property
    def gpu_mib(self) -> dict[str, int]:
        """The largest GPU of each model."""
        devices = [device for devices in self.devices.values() for device in devices]
        return {d.model: d.total_mib for d in sorted(devices, key=lambda d: d.total_mib)}

    @property
    def models(self) -> dict[str, set[str]]:
        return {name: {d.model for d in devices} for name, devices in self.devices.items()}

    def write(self, partition: str, mixed: bool) -> None:
        self._slurm.add_to("GresTypes", "gpu", "shard")
        if "slurmdbd" in self._slurm["AccountingStorageType"]:  # without it, slurmctld would stop
            self._slurm.add_to("AccountingStorageTRES", "gres/shard")
        self._write_partitions(partition, mixed)
        self._write_nodes(mixed)
        self._write_gres()
        self._note_meanings(mixed)

    def _note_meanings(self, mixed: bool) -> None:
        """What a reader of the diff could miss."""
        pool = compress(self.devices)
        if not mixed and (models := sorted(self.gpu_mib)):
            self.notes.append(
                f"On {pool}, Slurm's GPU types become g0, g1 and so on, and {', '.join(models)} a "
                "feature. A reservation, limit or report that names the old type misses those GPUs."
            )
        for kind in ("shard", "mps"):
            own = (n for n in self.devices if re.search(rf"\b{kind}:", self.nodes[n]["Gres"]))
            if nodes := compress(own):
                self.notes.append(f"{nodes} loses the gres/{kind} that you gave it.")
        if not any(self._slurm.lists("PrologFlags", flag) for flag in ("Alloc", "Contain", "X11")):
            self.notes.append(
                "With PrologFlags=Alloc, every job's prolog runs on all its nodes when it gets "
                "them, and no longer at its first step on each."
            )

    def features(self, name: str) -> str:
        """A GPU's type now numbers it, so its model becomes a feature."""
        models = (device.model for device in self.devices[name])
        return ",".join(dict.fromkeys([*_features(self.nodes[name]), *models]))

    def _describe(self, found: Inventory) -> list[Device]:
        name = found.node
        described, notes = describe(
            found, self.nodes[name], self._gpu_lines[name], detected=self._is_detected(name)
        )
        self.notes += notes
        return described

    def _is_detected(self, name: str) -> bool:
        lines = [line.pairs for line in self._gres.lines if "AutoDetect" in line.pairs]
        own = [line["AutoDetect"] for line in lines if name in expand(line["NodeName"])]
        return (own[-1] if own else self._gres["AutoDetect"]).lower() not in ("", "off")

    def _served_by(self, gres_line: Pairs) -> list[str]:
        if "NodeName" in gres_line:
            return expand(gres_line["NodeName"])
        return [name for name, node in self.nodes.items() if has_gpus(node)]

    def _outside(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name not in self.devices]

    def _write_nodes(self, mixed: bool) -> None:
        for line, values in self._slurm.records("NodeName"):
            names = expand(values["NodeName"])
            rest = self._outside(names)
            alike = defaultdict(list)
            for name in filter(self.devices.__contains__, names):
                alike[self._retyped(name), self.features(name)].append(name)
            key = "Feature" if "Feature" in values else "Features"
            # Once requests for these models ask for a feature, other nodes need it too.
            lacking = sorted(gpu_types(values) & self.gpu_mib.keys() - set(_features(values)))
            named = {key: ",".join([*_features(values), *lacking])} if mixed and lacking else {}
            if alike or named:
                line.replace(*([_only(line.pairs, rest).changed(named)] if rest else []))
            for (gres, features), group in alike.items():
                line.follow_with(_only(line.pairs, group).changed({"Gres": gres, key: features}))

    def _retyped(self, name: str) -> str:
        gres = [f"gpu:g{n}:1,shard:g{n}:{SHARDS_PER_GPU}" for n in range(len(self.devices[name]))]
        others = self.nodes[name].items("Gres")
        return ",".join(gres + [item for item in others if item.partition(":")[0] not in _GPU_GRES])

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
            self._gres.append(f"NodeName={compress(self.devices)} AutoDetect=off")
        alike = defaultdict(list)
        for name, devices in self.devices.items():
            for n, device in enumerate(devices):
                alike[f"Name=gpu Type=g{n} File={device.file} {device.details}"].append(name)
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
                names += self.nodes
            elif name in sets:
                feature = sets[name]["Feature"]
                names += self._members(sets[name]["Nodes"])
                names += [name for name, node in self.nodes.items() if feature in _features(node)]
            else:
                names.append(name)
        return list(dict.fromkeys(names))

    def _write_partitions(self, partition: str, mixed: bool) -> None:
        pool, former, defined = compress(self.devices), [], False
        for line, values in self._slurm.records("PartitionName"):
            name, members = values["PartitionName"], self._members(values["Nodes"])
            rest = self._outside(members)
            if name == partition:
                defined = True
                if set(members) != set(self.devices):
                    raise ColoError(
                        f"partition {name} exists with other nodes than {pool}; give it the "
                        "pool's nodes, or name another with --partition"
                    )
            elif rest != members:
                former.append((line, values))
                if not mixed:
                    line.replace(line.pairs.changed({"Nodes": compress(rest)}))
                if not mixed and self._is_open_ended(values["Nodes"]):
                    self.notes.append(
                        f"Partition {name} now lists its nodes, in place of {values['Nodes']}. A "
                        "node added to slurm.conf joins it when you run setup again, and a "
                        "dynamic node does not join it. To keep it open, give it a NodeSet of a "
                        "feature that the pool's nodes lack, or use --mixed."
                    )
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
        every = [values for _, values in former]
        line.follow_with(partitions.for_sharing(line.pairs, every).changed(ours))
        self.copied_partition = values["PartitionName"]
        self.notes.append(
            f"Partition {partition} copies the limits and access of {self.copied_partition}."
        )
        if dropped := partitions.not_copied(line.pairs):
            self.notes.append(f"It goes without {', '.join(dropped)}, so that jobs can share.")
        if wider := partitions.wider_limits(every):
            names = ", ".join(values["PartitionName"] for values in every)
            self.notes.append(
                f"So that every job of {names} fits, it has {Pairs().changed(wider)}. That holds "
                "for all who may use it; for other rules, define the partition yourself."
            )

    def _is_open_ended(self, hostlist: str) -> bool:
        """Whether a node that is added later could belong to this list."""
        pairs = [line.pairs for line in self._slurm.lines]
        by_feature = {line["NodeSet"] for line in pairs if "NodeSet" in line and line["Feature"]}
        return any(name.upper() == "ALL" or name in by_feature for name in expand(hostlist))
