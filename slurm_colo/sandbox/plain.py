"""A sandbox's Slurm before the toolkit: an ordinary GPU cluster's configuration."""

import itertools
import secrets
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from slurm_colo.model import ColoError
from slurm_colo.sandbox.tools import Slurm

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
PriorityType=priority/multifactor
Licenses=widget:1
GresTypes=gpu
"""
_HURRY = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0"  # starts in 1 s, not 3


def check_network() -> None:
    try:
        socket.getaddrinfo("127.0.0.1", None, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    except socket.gaierror as error:  # Slurm resolves with the same flag
        raise ColoError(
            "Slurm cannot start on a host whose only IPv4 address is 127.0.0.1; join any network, "
            "or as root run `ip address add 127.0.0.2/8 dev lo`"
        ) from error


def configure_slurm(
    root: Path,
    slurm: Slurm,
    nodes: Sequence[str],
    gpus: int,
    ports: Iterator[int],
    hurried: bool,
    swap_mib: int = 0,
) -> None:
    lines = [_SLURM_CONF.format(root=root, port=next(ports), user=psutil.Process().username())]
    lines += [_HURRY] * hurried
    lines += [f"PluginDir={slurm.plugins}"] if slurm.plugins else []
    lines += [
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={next(ports)} CPUs=32 "
        f"RealMemory={262144 + gpus * swap_mib} Features=a100 Gres=gpu:a100:{gpus}"
        for node in nodes
    ]
    lines += ["PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE"]
    (root / "etc/slurm.conf").write_text("\n".join([*lines, ""]))
    files = [root / f"dev/nvidia{number}" for number in range(gpus)]
    for file, device in zip(files, itertools.cycle(_CHARACTER_DEVICES)):
        file.symlink_to(Path("/dev", device))
    gres = (f"Name=gpu Type=a100 File={file} Flags=nvidia_gpu_env\n" for file in files)
    (root / "etc/gres.conf").write_text("".join(gres))
    if slurm.version >= (24, 5):  # older ones have no such plugin, and need none
        (root / "etc/cgroup.conf").write_text("CgroupPlugin=disabled\n")
    key = root / "state/munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
