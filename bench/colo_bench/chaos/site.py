"""The cluster of the chaos run: unequal nodes, power saving, QOS preemption and two users."""

import os
import pwd
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slurm_colo.gpu.mps import as_user
from slurm_colo.model import ColoError
from slurm_colo.sandbox import debian
from slurm_colo.sandbox.accounting import AccountedSite
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox, wait_for
from slurm_colo.sandbox.supervisor import Daemon

POOL = {
    "n1": "CPUs=32 RealMemory=262144 Features=a100",
    "n2": "CPUs=8 RealMemory=65536 Features=a100",
    "n3": "CPUs=16 RealMemory=131072 Features=a100,ssd",
}
GPUS = 3  # of each node
URGENT, SCAVENGER = "urgent", "scavenger"  # the first QOS preempts the second
REQUEUE_DELAY_S = 30  # Slurm keeps a requeued job back until its credential has expired

_OTHERS = (1, 2)  # daemon and bin, which every Linux has
_POWER = """\
SuspendProgram=/bin/true
ResumeProgram={root}/etc/boot
SuspendTime=86400
SuspendTimeout=2
ResumeTimeout=120
"""
_PREEMPTION = """\
AccountingStorageEnforce=limits,qos
PreemptType=preempt/qos
PreemptMode=REQUEUE
PriorityWeightQOS=1000
"""
_BOOT = """\
#!/bin/sh
PATH=/usr/bin:/bin
. {root}/env.sh
for node in $(scontrol show hostnames "$1"); do
    pids=$(cat {root}/run/slurmd-$node.pid {root}/run/watcher-$node.pid)
    kill -KILL $pids
done
sleep 1
kill -HUP "$(cat {root}/run/supervisor.pid)"
"""


class _ChaosSite(AccountedSite):
    def amend(self, ports: Iterator[int]) -> None:
        conf, boot = self.root / "etc/slurm.conf", self.root / "etc/boot"
        text = conf.read_text()
        for node, size in POOL.items():
            size = re.sub(
                r"(?<=RealMemory=)\d+", lambda m: str(int(m[0]) + GPUS * self.swap_mib), size
            )
            text = re.sub(rf"(NodeName={node} .*)CPUs=.* Features=\S+", rf"\1{size}", text)
        text = re.sub("AuthInfo=.*", rf"\g<0>,cred_expire={REQUEUE_DELAY_S}", text)
        text = re.sub("MinJobAge=.*", "MinJobAge=120", text)  # each look lists every job
        text += f"PartitionName=colo Nodes={','.join(POOL)}\n"  # so that jobs wait for the pool
        conf.write_text(_POWER.format(root=self.root) + text)
        boot.write_text(_BOOT.format(root=self.root))
        boot.chmod(0o755)
        if debian.available():
            self.add_accounting(ports, _PREEMPTION)

    def daemons(self) -> list[Daemon]:
        daemons = super().daemons()
        for daemon in daemons:
            if daemon.name.startswith("slurmd-"):
                daemon.argv.append("-b")  # Slurm then takes a restart for the node's boot
        return daemons


class Cluster:
    def __init__(self, sandbox: Sandbox, *, swaps: bool = False) -> None:
        self.swaps = swaps
        self.sandbox, self.work = sandbox, sandbox.folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.sbatch = sandbox.own_sbatch()
        self.release = self.ask("sinfo", "--version").split()[-1]
        self.uids: tuple[int, ...] = (os.geteuid(),)
        if not os.geteuid() and not self.run("colo", "--version", uid=_OTHERS[0]).returncode:
            self.uids = _OTHERS
        self.preempts = debian.available()
        if self.preempts:
            self._open_accounts()

    def run(self, *argv: str, uid: int | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.sandbox.command(*argv),
            cwd=self.work,
            env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            **as_user(os.geteuid() if uid is None else uid),
        )

    def ask(self, *argv: str) -> str:
        done = self.run(*argv)
        if done.returncode:
            fault = (done.stderr or done.stdout).strip()
            raise ColoError(f"{argv[0]} failed ({fault}); see {self.sandbox.folder}/log")
        return done.stdout

    def count_swaps(self) -> int:
        """By the jobs' logs."""
        logs = *self.work.glob("slurm-*.out"), *self.work.glob("*/log")
        return sum(log.read_bytes().count(b"swapping GPU memory out") for log in logs)

    def record(self, line: str) -> None:
        with (self.sandbox.folder / "log/chaos.log").open("a") as log:
            print(time.strftime("%H:%M:%S"), line.rstrip(), file=log)

    def _open_accounts(self) -> None:
        users = ",".join(pwd.getpwuid(uid).pw_name for uid in self.uids)
        for command in (
            f"add qos {SCAVENGER}",
            f"add qos {URGENT} priority=10 preempt={SCAVENGER}",
            "add account lab",
            f"add user {users} account=lab qos=normal,{URGENT},{SCAVENGER} defaultqos=normal",
        ):
            self.ask("sacctmgr", "-i", *command.split())
        trial = self.sbatch, "--test-only", "--wrap=:", "--account=lab", f"--qos={URGENT}"
        wait_for(lambda: not self.run(*trial, uid=self.uids[-1]).returncode, "the accounts")


@contextmanager
def chaos_cluster(slurm: str | None, *, swaps: bool = False) -> Iterator[Cluster]:
    swap_mib = 80 * 1024 * swaps
    with temporary_sandbox(
        len(POOL), GPUS, slurm=slurm, site=_ChaosSite, swap_mib=swap_mib
    ) as sandbox:
        yield Cluster(sandbox, swaps=swaps)
