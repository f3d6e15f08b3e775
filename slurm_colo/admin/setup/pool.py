"""The edits to slurm.conf and gres.conf that make a pool of some nodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from slurm_colo.admin.setup import partitions, swap
from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.admin.setup.devices import Device, describe
from slurm_colo.gpu.inventory import Inventory
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs
from slurm_colo.slurm.hostlist import compress, expand
from slurm_colo.slurm.records import ALONE, BILLED, SHARDS_PER_GPU
from slurm_colo.slurm.release import Release

_GPU_GRES = ("gpu", "shard", "mps")
_BILLED_PER_GPU = 10000  # never the limit: it has room for a hundred tenants that pay in full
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
    def __init__(
        self, slurm: Conf, gres: Conf, inventories: Sequence[Inventory], swap_mib: int = 0
    ) -> None:
        self._slurm, self._gres, self.nodes = slurm, gres, nodes(slurm)
        self.notes: list[str] = []
        self.alone: set[str] = set()  # nodes where no GPU is to have two jobs
        self.billed = self._keep_open = False
        self._gpu_lines = defaultdict(list)  # of gres.conf, by node
        for line in gres.lines:
            for name in self._served_by(line.pairs) if line.pairs["Name"] == "gpu" else ():
                self._gpu_lines[name].append(line.pairs)
        self.devices = {found.node: self._describe(found) for found in inventories}
        self._aside = {}
        for name, devices in self.devices.items():
            self._aside[name] = swap.set_aside(name, self.nodes[name], swap_mib * len(devices))
            if swap_mib:
                self.nodes[name] = self.nodes[name].changed(self._aside[name])

    @property
    def proposed_swap_gib(self) -> int:
        return min(
            swap.proposed_gib(self.nodes[name], len(devices), devices[0].total_mib)
            for name, devices in self.devices.items()
        )

    @property
    def gpu_mib(self) -> dict[str, int]:
        """The largest GPU of each model."""
        devices = [device for devices in self.devices.values() for device in devices]
        return {d.model: d.total_mib for d in sorted(devices, key=lambda d: d.total_mib)}

    @property
    def models(self) -> dict[str, set[str]]:
        return {name: {d.model for d in devices} for name, devices in self.devices.items()}

    @property
    def unlike(self) -> dict[str, str]:
        """By model, the other nodes that have it beside another type of GPU, such as MIG's."""
        types = {name: gpu_types(self.nodes[name]) for name in self._outside(self.nodes)}
        several = {name: kinds for name, kinds in types.items() if len(kinds) > 1}
        found = {m: [n for n, kinds in several.items() if m in kinds] for m in self.gpu_mib}
        return {model: compress(names) for model, names in found.items() if names}

    def write(
        self, partition: str, mixed: bool, release: Release, *, anew: bool, keep_open: bool
    ) -> None:
        """`anew`: the nodes are idle. A new gres would drain a node whose slurmd lacks it."""
        accounted = "slurmdbd" in self._slurm["AccountingStorageType"]
        earlier = [each.items("GresTypes") for each in self._slurm.written if "GresTypes" in each]
        self.billed = accounted and (anew or not earlier or BILLED in earlier[-1])
        self._keep_open = keep_open
        self._slurm.add_to("GresTypes", "gpu", "shard", *[BILLED] * self.billed)
        if accounted:  # without it, slurmctld would stop
            kinds = [BILLED, *(f"{BILLED}:{model}" for model in sorted(self.gpu_mib))] * self.billed
            self._slurm.add_to("AccountingStorageTRES", *(f"gres/{k}" for k in ["shard", *kinds]))
        self._write_partitions(partition, mixed)
        self._write_nodes(mixed)
        self._write_gres(release)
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
        alone = [ALONE] * (name in self.alone)
        return ",".join(dict.fromkeys([*_features(self.nodes[name]), *models, *alone]))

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
            uniform = mixed and lacking and len(gpu_types(values)) == 1
            named = {key: ",".join([*_features(values), *lacking])} if uniform else {}
            if alike or named:
                line.replace(*([_only(line.pairs, rest).changed(named)] if rest else []))
            for (gres, features), group in alike.items():
                changes = {"Gres": gres, key: features} | self._aside[group[0]]
                line.follow_with(_only(line.pairs, group).changed(changes))

    def _retyped(self, name: str) -> str:
        gres = [f"gpu:g{n}:1,shard:g{n}:{SHARDS_PER_GPU}" for n in range(len(self.devices[name]))]
        gres += [f"{BILLED}:{model}:{count}" for model, count in self._billed(name).items()]
        others = self.nodes[name].items("Gres")
        return ",".join(gres + [item for item in others if item.partition(":")[0] not in _GPU_GRES])

    def _billed(self, name: str) -> dict[str, int]:
        models = Counter(device.model for device in self.devices[name] if self.billed)
        return {model: count * _BILLED_PER_GPU for model, count in models.items()}

    def _write_gres(self, release: Release) -> None:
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
        # Without Explicit, an --exclusive job would be given all of it, and billed for that.
        flags, counts = "CountOnly" + ",Explicit" * (release >= (23, 2)), defaultdict(list)
        for name in self.devices:
            for model, count in self._billed(name).items():
                counts[f"Name={BILLED} Type={model} Count={count} Flags={flags}"].append(name)
        for text, names in counts.items():
            self._gres.append(f"NodeName={compress(names)} {text}")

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
        """The nodes stay where they are, so each job keeps its partition's rules."""
        pool, sites, defined = compress(self.devices), [], False
        for line, values in self._slurm.records("PartitionName"):
            name, members = values["PartitionName"], self._members(values["Nodes"])
            if name == partition and set(members) != set(self.devices):
                raise ColoError(
                    f"partition {name} exists with other nodes than {pool}; give it the "
                    "pool's nodes, or name another with --partition"
                )
            defined |= name == partition
            if (rest := self._outside(members)) == members:
                continue
            sites.append((line, values))
            if prices := self._prices(values, members):
                line.replace(line.pairs.changed(prices))
            if not (
                mixed
                or name == partition
                or any(has_gpus(self.nodes[n]) for n in rest if n in self.nodes)
            ):
                self.notes.append(f"Partition {name} is left with no GPUs for jobs without --colo.")
        if defined:
            return
        ours = partitions.own(partition, pool, [values for _, values in sites])
        for earlier in self._slurm.written if self._keep_open else ():
            if earlier["PartitionName"] == partition and partitions.is_open(earlier):
                ours = earlier.changed({"Nodes": pool} | self._prices(earlier, self.devices))
        if sites:  # under the same DEFAULT lines
            sites[0][0].follow_with(ours)
        else:
            self._slurm.append(ours)

    def _prices(self, values: Pairs, members: Collection[str]) -> dict[str, str]:
        models = {device.model for name in members for device in self.devices.get(name, ())}
        before = values.items("TRESBillingWeights")
        after = partitions.priced(before, models, billed=self.billed)
        return {"TRESBillingWeights": ",".join(after)} if after != before else {}
