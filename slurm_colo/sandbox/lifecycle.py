"""Bringing a sandbox up and down, and running commands in it."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil

from slurm_colo.admin.setup.hazards import pipe_excess_bytes
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import Status
from slurm_colo.sandbox import releases, supervisor
from slurm_colo.sandbox.plain import check_network
from slurm_colo.sandbox.site import Site
from slurm_colo.sandbox.tools import find_slurm

_PLAIN_PATH = re.compile(r"[\w./-]+", re.ASCII)
_READY_S = 120.0

Found = TypeVar("Found")


def wait_for(look: Callable[[], Found | None], what: str, timeout_s: float = _READY_S) -> Found:
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        if time.monotonic() > deadline:
            raise ColoError(f"waited {timeout_s:g} s in vain for {what}")
        time.sleep(0.2)
    return found


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._marker = self.folder / ".colo-sandbox"  # holds the path that its configuration uses

    @property
    def is_up(self) -> bool:
        return supervisor.running(self.folder, "supervisor") is not None

    def up(
        self,
        pool_nodes: int = 2,
        gpus: int = 4,
        *,
        slurm: str | None = None,
        mixed: bool = False,
        lend: bool = True,
        preload: bool = False,
        swap_mib: int = 0,
        hurried: bool = True,
        site: type[Site] = Site,
        amendment: str = "",
    ) -> None:
        """A sandbox that was down keeps its history. In one that is up, dead daemons restart."""
        if parent := supervisor.running(self.folder, "supervisor"):
            self._forget_ended()
            parent.send_signal(signal.SIGHUP)
            wait_for(self._ready, "the sandbox's daemons")
            return
        check_network()
        umask = os.umask(0o022)  # other users' jobs read the configuration
        try:
            tools = releases.unpack(slurm) if slurm else find_slurm()
            self._claim()
            try:
                root = self._short_path(f"n{pool_nodes}", gpus)
                made = site(root, tools, pool_nodes, gpus, mixed, hurried, lend, preload)
                self._start(replace(made, swap_mib=swap_mib, amendment=amendment))
                wait_for(self._ready, f"the sandbox to start; see the logs in {self.folder}/log")
            except BaseException:
                self.down()
                raise
        except OSError as error:
            raise ColoError(f"cannot make the sandbox: {error}; choose another folder") from error
        finally:
            os.umask(umask)

    def down(self) -> None:
        if not self._marker.exists():
            raise ColoError(f"{self.folder} is not a sandbox; give the folder that `up` was given")
        parent = supervisor.running(self.folder, "supervisor")
        if parent:
            supervisor.end([parent], grace_s=60)
        elif supervisor.daemons_file(self.folder).exists():
            self._end_without_supervisor()
        alias = Path(self._marker.read_text())
        if alias.is_symlink() and alias.resolve() == self.folder:
            alias.unlink()
        shutil.rmtree(self.folder / "run", ignore_errors=True)

    def command(self, *argv: str) -> list[str]:
        """The command as a shell that has sourced env.sh would run it."""
        return ["sh", "-c", '. "$0" && exec "$@"', str(self.folder / "env.sh"), *argv]

    def run(self, *argv: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.command(*argv),
            cwd=cwd or self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )

    def must_run(self, *argv: str) -> subprocess.CompletedProcess[str]:
        done = self.run(*argv)
        if done.returncode:
            raise ColoError(f"{argv[0]} failed ({done.stderr.strip()}); see {self.folder}/log")
        return done

    def own_sbatch(self) -> str:
        """Slurm's, past the wrapper."""
        scontrol = self.must_run("sh", "-c", "command -v scontrol").stdout.strip()
        return str(Path(scontrol).with_name("sbatch"))

    def job_log(self, job_id: str) -> str:
        """Of a batch job that `run` submitted. Empty until it starts."""
        path = self.folder / f"slurm-{job_id}.out"
        return path.read_text() if path.exists() else ""

    def status(self) -> Status | None:
        done = self.run("colo-status", "--json")
        return None if done.returncode else msgspec.json.decode(done.stdout, type=Status)

    def _claim(self) -> None:
        if self._marker.exists():
            self.down()
            for stale in self.folder.glob("state/*"):
                if stale.is_dir():  # Slurm's state may be of other nodes; the history is a file
                    shutil.rmtree(stale)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        taken = {"bin", "dev", "env.sh", "etc", "lib", "log", "run", "state"}
        if clashes := sorted(taken & {path.name for path in self.folder.iterdir()}):
            raise ColoError(f"{self.folder} has its own {clashes[0]}; choose a new or empty folder")
        self._marker.write_text(str(self.folder))

    def _short_path(self, node: str, gpus: int) -> Path:
        """A socket's address is short and slurm.conf has no quoting, so other paths get a link."""
        path = self.folder
        if not _PLAIN_PATH.fullmatch(str(path)) or pipe_excess_bytes(f"{path}/run", node, gpus):
            path = Path(f"/tmp/colo-{secrets.token_hex(6)}")
            path.symlink_to(self.folder)
        self._marker.write_text(str(path))
        return path

    def _start(self, site: Site) -> None:
        site.write()
        supervisor.daemons_file(site.root).write_bytes(msgspec.json.encode(site.daemons()))
        with (site.root / "log/supervisor.log").open("w") as log:
            argv = [sys.executable, "-m", supervisor.__name__, str(site.root)]
            parent = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        supervisor.note_pid(site.root, "supervisor", parent.pid)

    def _names(self) -> list[str]:
        return [daemon.name for daemon in supervisor.read_daemons(self.folder)]

    def _forget_ended(self) -> None:
        for name in self._names():
            if not supervisor.running(self.folder, name):
                supervisor.pid_file(self.folder, name).unlink(missing_ok=True)

    def _ready(self) -> bool:
        daemons = supervisor.read_daemons(self.folder)
        for name in ("supervisor", *(daemon.name for daemon in daemons)):
            if not supervisor.pid_file(self.folder, name).exists():
                return False
            if not supervisor.running(self.folder, name):
                log = self.folder / f"log/{name}.log"
                last = " ".join(log.read_text(errors="replace").splitlines()[-3:])
                raise ColoError(f"the sandbox's {name} ended at once ({last}); see {log}")
        # The dispatcher cannot tell: it goes on showing a dead watcher's last report for a while.
        if not all(Path(daemon.socket).exists() for daemon in daemons if daemon.socket):
            return False
        # A set, since a mixed node is listed in each of its two partitions.
        states = set(self.run("sinfo", "--noheader", "--Node", "--format=%N:%T").stdout.split())
        if not states or any("*" in state or "unknown" in state for state in states):
            return False
        status = self.status()
        return bool(
            status
            and len({gpu.node for gpu in status.gpus}) == len(states)
            and any(gpu.pool for gpu in status.gpus)
            and not any("will be once a GPU is idle" in problem for problem in status.problems)
        )

    def _end_without_supervisor(self) -> None:
        processes = [p for name in self._names() if (p := supervisor.running(self.folder, name))]
        if supervisor.running(self.folder, "slurmctld"):  # only Slurm knows its jobs' processes now
            self.run("sh", "-c", "squeue -h -o %i | xargs -r scancel")
            with suppress(ColoError):
                wait_for(lambda: not self.run("squeue", "-h").stdout, "the jobs to end", 30)
        while processes := [*filter(supervisor.alive, processes), *self._orphans()]:
            for process in list(processes):
                with suppress(psutil.Error):
                    processes += process.children(recursive=True)
            if not supervisor.end(processes):
                raise ColoError(f"some of {self.folder}'s processes live on; run this as its owner")

    def _orphans(self) -> Iterator[psutil.Process]:
        """Jobs and MPS daemons. A shell that only sourced env.sh is on no node, and is spared."""
        conf, spared = f"{self._marker.read_text()}/etc/slurm.conf", psutil.Process()
        for process in set(psutil.process_iter()) - {spared, *spared.parents()}:
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("SLURM_CONF") == conf and "SLURMD_NODENAME" in env:
                    yield process
                    if (parent := process.parent()) and parent.name().startswith("slurmstepd"):
                        yield parent


@contextmanager
def temporary_sandbox(pool_nodes: int = 2, gpus: int = 4, **options: Any) -> Iterator[Sandbox]:
    """`options` are those of `up`. It always goes down, and after an error its logs stay."""
    sandbox = Sandbox(Path(tempfile.mkdtemp(prefix="colo-")))
    sandbox.folder.chmod(0o755)
    endings = signal.SIGTERM, signal.SIGHUP
    handlers = [signal.signal(number, signal.default_int_handler) for number in endings]
    keep = False
    try:
        sandbox.up(pool_nodes, gpus, **options)
        yield sandbox
    except Exception:
        keep = True
        raise
    finally:
        sandbox.down()
        for number, handler in zip(endings, handlers, strict=True):
            signal.signal(number, handler)
        if not keep:
            shutil.rmtree(sandbox.folder)
