"""A sandbox's folder: a plain Slurm cluster, in which `colo setup`'s code installs the toolkit."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_colo.admin.setup.plan import Host, install
from slurm_colo.admin.setup.templates import PACKAGE
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError
from slurm_colo.sandbox.emulator.device import MEMORY_MIB
from slurm_colo.sandbox.emulator.gpu import NAME
from slurm_colo.sandbox.plain import configure_slurm
from slurm_colo.sandbox.shell import sandbox_variables, write_commands
from slurm_colo.sandbox.supervisor import Daemon
from slurm_colo.sandbox.tools import Slurm, build_libcuda, build_library, unpacked_compiler
from slurm_colo.sandbox.traffic import free_ports

_COLO_TOML = """\
[slurm]
lend = {lend}

[dispatcher]
port = {port}

[export]
dispatcher_port = 0
watcher_port = 0
targets_dir = "{root}/run/targets"

[watcher]
run_dir = "{root}/run"
spool_dir = "{root}/state/spool"
report_s = 1
device_names = "numbers"
preload = {preload}
swap_gib = {swap_gib}
swap_after_s = 20

[history]
path = "{root}/state/history.db"
interval_s = 2
min_run_s = 10

[control]
evict_after_s = 20

[setup]
lib_dir = "{root}/lib"
unit_dir = "{root}/etc/systemd"
include_dir = {headers}
"""


@dataclass(frozen=True)
class Site:
    root: Path  # short and plain: it goes into socket addresses and Slurm's configuration
    slurm: Slurm
    pool_nodes: int
    gpus: int
    mixed: bool = False
    hurried: bool = True  # else the scheduler has its default settings
    lend: bool = True
    preload: bool = False
    swap_mib: int = 0  # for each GPU. It implies the preload
    amendment: str = ""  # a shell command, run in etc/ before `colo setup` is

    @property
    def nodes(self) -> list[str]:
        """The pool's, then the ordinary one, unless they are mixed."""
        return [f"n{number + 1}" for number in range(self.pool_nodes + (not self.mixed))]

    def write(self) -> None:
        root, ports = self.root, free_ports()
        for folder in ("bin", "dev", "etc", "lib"):  # of an earlier start
            shutil.rmtree(root / folder, ignore_errors=True)
        for folder in ("bin", "dev", "etc", "lib/nvml", "log", "run", "state/slurmctld"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        configure_slurm(root, self.slurm, self.nodes, self.gpus, ports, self.hurried, self.swap_mib)
        self.amend(ports)
        if status := subprocess.call(["sh", "-ec", self.amendment], cwd=root / "etc"):
            raise ColoError(f"the --amend command ended with status {status}; mend it")
        build_library(root / "lib/loopback.so", [PACKAGE / "sandbox/loopback.c"])
        build_library(root / "lib/nvml/libnvidia-ml.so.1", [PACKAGE / "sandbox/emulator/nvml.c"])
        (root / "lib/cuda").mkdir()
        build_libcuda(root / "lib/cuda")
        self._install_toolkit(next(ports))
        write_commands(root, self.slurm, self.nodes)

    def amend(self, ports: Iterator[int]) -> None:
        """For a subclass, to change the plain cluster before `colo setup` reads its files."""

    def daemons(self) -> list[Daemon]:
        """In the order in which to start them."""
        root, programs = self.root, {name: str(path) for name, path in self.slurm.daemons.items()}
        env = sandbox_variables(root) | {
            "PATH": f"{self.slurm.commands}:{os.environ.get('PATH', os.defpath)}",
            "LD_LIBRARY_PATH": self.slurm.library_path,
        }
        local = env | {"LD_PRELOAD": f"{root}/lib/loopback.so"}
        munged = [programs["munged"], "--foreground", "--force", f"--socket={root}/run/munge.sock"]
        munged += [f"--{kind}-file={root}/state/munge.{kind}" for kind in ("key", "pid", "seed")]
        colo = [sys.executable, "-m", "slurm_colo"]
        daemons = [
            Daemon("munged", munged, env, f"{root}/run/munge.sock"),
            Daemon("slurmctld", [programs["slurmctld"], "-D"], local),
            Daemon("dispatcher", [*colo, "dispatcher"], env),
        ]
        for node in self.nodes:
            slurmd = [programs["slurmd"], "-D", "-N", node, "-d", programs["slurmstepd"]]
            address = f"{root}/run/{node}.sock"
            emulator = [
                sys.executable,
                "-m",
                "slurm_colo.sandbox.emulator.server",
                "--socket",
                address,
            ]
            emulator += ["--node", node, "--gpus", str(self.gpus)]
            drivers = f"{root}/lib/nvml:{root}/lib/cuda"
            driver = {
                "SLURMD_NODENAME": node,
                "PATH": f"{root}/lib/{node}:{env['PATH']}",
                "LD_LIBRARY_PATH": f"{drivers}:{self.slurm.library_path}".rstrip(":"),
            }
            watcher = [*colo, "watcher", "--node", node]
            daemons += [
                Daemon(f"slurmd-{node}", slurmd, local | {"COLO_NODE": node}),
                Daemon(f"emulator-{node}", emulator, env, address),
                Daemon(f"watcher-{node}", watcher, env | driver, f"{root}/run/{node}/hook.sock"),
            ]
        return daemons

    def _install_toolkit(self, port: int) -> None:
        slurm, etc = self.slurm, self.root / "etc"
        headers = json.dumps(str(slurm.headers), ensure_ascii=False)
        (etc / "colo.toml").write_text(
            _COLO_TOML.format(
                root=self.root,
                port=port,
                headers=headers,
                lend=json.dumps(self.lend),
                preload=json.dumps(self.preload or bool(self.swap_mib)),
                swap_gib=self.swap_mib / 1024,
            )
        )
        host = Host(
            etc / "slurm.conf",
            etc / "colo.toml",
            slurm.commands,
            slurm.version,
            compiler=unpacked_compiler(),
        )
        gpus = tuple(Gpu(NAME, MEMORY_MIB, minor) for minor in range(self.gpus))
        pool = [Inventory(node, gpus) for node in self.nodes[: self.pool_nodes]]
        host.tree.apply(install(host, "colo", pool, self.mixed).changes)
