"""A sandbox's folder: Slurm's configuration, with the toolkit installed as an admin would."""

import itertools
import os
import random
import secrets
import shlex
import shutil
import socket
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

import slurm_colo
from slurm_colo.model import ColoError
from slurm_colo.sandbox.supervisor import Daemon
from slurm_colo.sandbox.tools import Slurm, build_library

POOL, ORDINARY = "colo", "gpu"  # the partitions

_PACKAGE = Path(slurm_colo.__file__).parent
_SHARE = _PACKAGE / "share" if (_PACKAGE / "share").is_dir() else _PACKAGE.parent  # or a checkout
_CHARACTER_DEVICES = ("null", "zero", "full", "random", "urandom")  # slurmd accepts no other files

_SLURM_CONF = """\
ClusterName=sandbox
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/run/munge.sock
StateSaveLocation={root}/state/slurmctld
SlurmdSpoolDir={root}/state/%n
SlurmctldPidFile={root}/state/slurmctld.pid
SlurmdPidFile={root}/state/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=10
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=4096
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PriorityType=priority/multifactor
Licenses=widget:1

# What slurm-colo adds, with the pool's lines below and in gres.conf
GresTypes=gpu,shard
JobSubmitPlugins=lua
CliFilterPlugins=lua
PlugStackConfig={root}/etc/plugstack.conf
Prolog={root}/etc/colo-prolog
Epilog={root}/etc/colo-epilog
PrologFlags=Alloc

"""

_COLO_TOML = """\
[slurm]
munge_socket = "{root}/run/munge.sock"

[dispatcher]
port = {port}
user = "{user}"

[export]
dispatcher_port = 0
watcher_port = 0
targets_dir = "{root}/run/targets"

[watcher]
run_dir = "{root}/run"
spool_dir = "{root}/state/spool"
report_s = 1

[history]
path = "{root}/state/history.db"
interval_s = 2
min_run_s = 10
"""


def _free_ports() -> Iterator[int]:
    """Below the range that the kernel hands out, so that none is taken before we use it."""
    for port in random.sample(range(10_000, 20_000), 2000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


@dataclass(frozen=True)
class Site:
    root: Path  # short and plain: it goes into socket addresses and Slurm's configuration
    slurm: Slurm
    pool_nodes: int
    gpus: int

    @property
    def nodes(self) -> list[str]:
        """The pool's, then the ordinary one."""
        return [f"n{number + 1}" for number in range(self.pool_nodes + 1)]

    def write(self) -> None:
        for folder in ("bin", "dev", "etc", "lib/nvml", "log", "run", "state/slurmctld"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        ports = _free_ports()
        self._configure_slurm(ports)
        self._install_toolkit(next(ports))
        self._write_commands()

    def daemons(self) -> list[Daemon]:
        """In the order in which to start them."""
        root, programs = self.root, {name: str(path) for name, path in self.slurm.daemons.items()}
        env = self._variables() | {
            "PATH": f"{self.slurm.commands}:{os.environ.get('PATH', os.defpath)}",
            "LD_LIBRARY_PATH": self._libraries(),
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
            emulator = [sys.executable, "-m", "slurm_colo.emulator.server", "--socket", address]
            emulator += ["--node", node, "--gpus", str(self.gpus)]
            driver = {
                "SLURMD_NODENAME": node,
                "PATH": f"{root}/lib/{node}:{env['PATH']}",
                "LD_LIBRARY_PATH": f"{root}/lib/nvml:{self._libraries()}".rstrip(":"),
            }
            daemons += [
                Daemon(f"slurmd-{node}", slurmd, local),
                Daemon(f"emulator-{node}", emulator, env, address),
                Daemon(f"watcher-{node}", [*colo, "watcher", "--node", node], env | driver),
            ]
        return daemons

    def _configure_slurm(self, ports: Iterator[int]) -> None:
        root, numbers = self.root, range(self.gpus)
        for number, device in zip(numbers, itertools.cycle(_CHARACTER_DEVICES)):
            _link(root / f"dev/nvidia{number}", Path("/dev", device))
        user = psutil.Process().username()
        lines = [_SLURM_CONF.format(root=root, port=next(ports), user=user)]
        lines += [f"PluginDir={self.slurm.plugins}"] if self.slurm.plugins else []
        *pool, ordinary = self.nodes
        typed = ",".join(f"gpu:g{number}:1,shard:g{number}:100" for number in numbers)
        whole, pool_list = f"gpu:a100:{self.gpus}", ",".join(pool)
        lines += [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={next(ports)} CPUs=32 "
            f"RealMemory=262144 Features=a100 Gres={typed if node in pool else whole}"
            for node in self.nodes
        ]
        lines += [
            f"PartitionName={ORDINARY} Nodes={ordinary} Default=YES MaxTime=INFINITE",
            f"PartitionName={POOL} Nodes={pool_list} MaxTime=INFINITE",
        ]
        (root / "etc/slurm.conf").write_text("\n".join([*lines, ""]))
        (root / "etc/gres.conf").write_text(
            "".join(
                f"NodeName={pool_list} Name=gpu Type=g{n} File={root}/dev/nvidia{n}\n"
                f"NodeName={pool_list} Name=shard Type=g{n} Count=100 File={root}/dev/nvidia{n}\n"
                f"NodeName={ordinary} Name=gpu Type=a100 File={root}/dev/nvidia{n}\n"
                for n in numbers
            )
        )
        if self.slurm.version >= (24, 5):  # older ones have no such plugin, and need none
            (root / "etc/cgroup.conf").write_text("CgroupPlugin=disabled\n")
        key = root / "state/munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        build_library(root / "lib/loopback.so", [_PACKAGE / "sandbox/loopback.c"])
        build_library(root / "lib/nvml/libnvidia-ml.so.1", [_PACKAGE / "emulator/nvml.c"])

    def _install_toolkit(self, port: int) -> None:
        root = self.root
        sources = sorted((_SHARE / "spank").glob("*.c"))
        build_library(root / "lib/colo.so", sources, f"-I{self.slurm.headers}")
        values = {"python": sys.executable, "partition": POOL}
        values |= {f"{name}_dir": f"{root}/{name}" for name in ("etc", "lib", "run")}
        templates = [
            _SHARE / "etc" / name
            for name in (
                "colo.lua",
                "job_submit.lua",
                "plugstack.conf",
                "colo_cli.lua",
                "cli_filter.lua",
            )
        ]
        for template in (*templates, *(_SHARE / "prolog_epilog").iterdir()):
            text = template.read_text()
            for name, value in values.items():
                text = text.replace(f"@{name}@", value)
            installed = root / "etc" / template.name
            installed.write_text(text)
            installed.chmod(0o755 if text.startswith("#!") else 0o644)
        (root / "etc/colo.toml").write_text(
            _COLO_TOML.format(root=root, port=port, user=psutil.Process().username())
        )

    def _write_commands(self) -> None:
        root, variables = self.root, self._variables()
        folders = sysconfig.get_path("scripts"), str(Path(sys.argv[0]).parent), *os.get_exec_path()
        wrapper = shutil.which("colo-sbatch", path=":".join(folders))
        if not wrapper:
            raise ColoError("colo-sbatch is not on PATH; install slurm-colo again with pip")
        for name in ("sbatch", "colo-sbatch"):
            _link(root / "bin" / name, Path(wrapper).resolve())
        python = [sys.executable, "-m"]
        mps = [*python, "slurm_colo.emulator.mps_control"]
        _script(root / "bin/colo", variables, [*python, "slurm_colo"])
        _script(root / "bin/colo-status", variables, [*python, "slurm_colo.cli.status"])
        _script(root / "bin/nvidia-cuda-mps-control", variables, mps)
        for node in self.nodes:  # the watcher gives MPS a bare environment
            program = root / "lib" / node / "nvidia-cuda-mps-control"
            _script(program, variables | {"SLURMD_NODENAME": node}, mps)
        for name in ("srun", "salloc"):  # they listen too
            preload = {"LD_PRELOAD": f"{root}/lib/loopback.so"}
            _script(root / "bin" / name, preload, [str(self.slurm.commands / name)])
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        lines.append(f'export PATH={shlex.quote(f"{root}/bin:{self.slurm.commands}")}:"$PATH"')
        if self.slurm.libraries:
            libraries = shlex.quote(self._libraries())
            lines.append(
                f'export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
            )
        (root / "env.sh").write_text("\n".join(["# Source this to use the sandbox.", *lines, ""]))

    def _variables(self) -> dict[str, str]:
        return {
            "SLURM_CONF": f"{self.root}/etc/slurm.conf",
            "COLO_CONFIG": f"{self.root}/etc/colo.toml",
            "COLO_EMULATOR": f"{self.root}/run",
        }

    def _libraries(self) -> str:
        return ":".join(map(str, self.slurm.libraries))


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _script(path: Path, variables: Mapping[str, str], command: list[str]) -> None:
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexport {exports}\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
