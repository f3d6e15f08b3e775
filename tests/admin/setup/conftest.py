"""A site on paper: its files under a DESTDIR, with no Slurm running."""

from pathlib import Path

import pytest

from slurm_colo.admin.setup import plugin
from slurm_colo.admin.setup.plan import Host, install, uninstall
from slurm_colo.admin.setup.tree import Tree
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.sandbox.tools import find_slurm, unpacked_compiler

SLURM_CONF = """\
ClusterName=Lab
SlurmctldHost=head(10.0.0.1)
SlurmctldHost=spare(10.0.0.2)
SlurmUser=slurm
SelectType=select/cons_tres
GresTypes=gpu
NodeName=gpu[01-03] Sockets=2 CoresPerSocket=16 Gres=gpu:a100:2
NodeName=cpu[1-9] CPUs=64
PartitionName=main Nodes=ALL Default=YES
"""


class Paper:
    etc = Path("/nowhere/slurm")

    def __init__(self, root):
        self.root = root
        self.write("slurm.conf", SLURM_CONF)
        self.write("gres.conf", "Name=gpu Type=a100 File=/dev/nvidia[0-1]\n")

    def path(self, name):
        return self.root / (self.etc / name).relative_to("/")

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def add(self, text):
        self.write("slurm.conf", self.read("slurm.conf") + text)

    def read(self, name):
        return self.path(name).read_text()

    def ours(self, name):
        lines = self.read(name).splitlines()
        return [line.removesuffix(" # colo setup") for line in lines if "# colo setup" in line]

    def snapshot(self):
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mode) for path in files}

    def host(self):
        conf, toml = self.etc / "slurm.conf", self.etc / "colo.toml"
        return Host(conf, toml, Path("/opt/slurm/bin"), (22, 5), Tree(self.root))

    def install(self, *nodes, gpus=None, partition="colo"):
        gpus = gpus or [Gpu("NVIDIA A100-SXM4-80GB", 81920, minor) for minor in range(2)]
        return self._apply(
            install(self.host(), partition, [Inventory(n, tuple(gpus), 2) for n in nodes])
        )

    def uninstall(self):
        return self._apply(uninstall(self.host(), scripts_in_use=False))

    def _apply(self, plan):
        self.host().tree.apply(plan.changes)
        return plan


@pytest.fixture(scope="session")
def built_plugin():
    slurm = find_slurm()
    return plugin.build_plugin(slurm.headers, slurm.version, unpacked_compiler())


@pytest.fixture
def site(tmp_path, monkeypatch, built_plugin):
    monkeypatch.setattr(plugin, "find_headers", lambda *_: tmp_path)
    monkeypatch.setattr(plugin, "build_plugin", lambda *_: built_plugin)
    return Paper(tmp_path)
