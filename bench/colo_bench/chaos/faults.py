"""The faults of the chaos run. Each is a context: the fault holds inside it, and is then undone.

To add one, write its context and add a line to `Faults.kinds`.
"""

import itertools
import math
import pwd
import random
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import psutil

from colo_bench.chaos import jobs as chaos_jobs
from colo_bench.chaos.jobs import Order
from colo_bench.chaos.promise import PROMISED_S, Clock
from colo_bench.chaos.queue import Queue
from colo_bench.chaos.site import GPUS, POOL, SCAVENGER, URGENT, Cluster
from slurm_colo.config import parse_settings
from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import Sandbox, wait_for

_NODES = tuple(POOL)
_UNSPARED = _NODES[1:]  # the first has the jobs that keep training paused to the end
_BRIEF_S = 0.5, 4.0
_LASTING_S = PROMISED_S + 5.0, PROMISED_S + 20.0

Poll = Callable[[], bool]  # called at each look while its fault holds; True ends the fault early


def processes(sandbox: Sandbox, word: str = "") -> list[psutil.Process]:
    """The sandbox's own processes that have this in their command line."""
    parent = supervisor.running(sandbox.folder, "supervisor")
    found = []
    for process in parent.children(recursive=True) if parent else []:
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


@dataclass(frozen=True)
class Kind:
    inject: Callable[[str], AbstractContextManager[Poll | None]]  # given one of the targets
    part: str | None = None  # faults of one part take turns at a target; all others overlap
    targets: Sequence[str] = ("",)
    weight: int = 2
    lasting: float = 0.0  # the share of them that outlast the promise, and so put it to the test

    def hold_s(self, rng: random.Random) -> float:
        return rng.uniform(*(_LASTING_S if rng.random() < self.lasting else _BRIEF_S))


class Faults:
    def __init__(self, cluster: Cluster, queue: Queue, clock: Clock, rng: random.Random) -> None:
        self._cluster, self._queue, self._clock, self._rng = cluster, queue, clock, rng
        self._sandbox, self._serial = cluster.sandbox, itertools.count()
        settings = self._sandbox.folder / "etc/colo.toml"
        self._port = parse_settings(settings.read_text(), settings).dispatcher.port
        self.interrupted: Counter[str] = Counter()  # services killed while a job gave way
        device = self._device
        self.kinds = {
            "dispatcher killed": Kind(self._kill_dispatcher, "dispatcher", weight=1),
            "restore": Kind(self._restore, "dispatcher", weight=1),
            "slurmctld restarted": Kind(self._restart_slurmctld, weight=1),
            "watcher killed": Kind(self._kill_watcher, "watcher", _NODES, 1),
            "watcher hung": Kind(self._hang_watcher, "watcher", _NODES, lasting=0.1),
            "MPS killed": Kind(self._kill_mps, None, _UNSPARED),
            "MPS cannot start": Kind(partial(device, "no-start"), "device", _NODES),
            "MPS fault": Kind(partial(device, "fault-on-kill"), "device", _UNSPARED),
            "GPU lost": Kind(lambda n: device(f"lost-{rng.randrange(GPUS)}", n), "device", _NODES),
            "node drained": Kind(self._drain, "state", _NODES, lasting=0.1),
            "node powered down": Kind(self._power_down, "state", _UNSPARED, 1, lasting=0.5),
            "reservation": Kind(self._reserve, "calendar", _NODES, lasting=0.3),
            "maintenance window": Kind(self._maintain, "calendar", _NODES, lasting=0.3),
            "job that cannot start": Kind(self._block, lasting=0.5),
            "preemption": Kind(self._preempt, "qos", _UNSPARED, int(cluster.preempts), 1.0),
            "eviction": Kind(self._evict, "lending", _UNSPARED, 1, lasting=1.0),
            "lease run out": Kind(self._recall, "lease", _UNSPARED, 1, lasting=1.0),
            "swap": Kind(self._swap, "swapping", _UNSPARED, 3 * cluster.swaps, lasting=1.0),
            "job updated": Kind(self._update, weight=4),
            "job cancelled": Kind(lambda _: self._job("PD,R", "scancel")),
            "job held": Kind(lambda _: self._job("PD", "scontrol hold", "scontrol release")),
            "job suspended": Kind(lambda _: self._job("R", "scontrol suspend", "scontrol resume")),
            "job requeued": Kind(lambda _: self._job("R", "scontrol requeue"), weight=1),
        }

    def _end(self, name: str, number: int) -> None:
        if found := supervisor.running(self._sandbox.folder, name):
            with suppress(psutil.NoSuchProcess):
                found.send_signal(number)
            supervisor.end([found], grace_s=30)

    def revive(self) -> None:
        """Start the daemons that have ended, without the wait of `Sandbox.up`."""
        if parent := supervisor.running(self._sandbox.folder, "supervisor"):
            parent.send_signal(signal.SIGHUP)

    def _dispatcher_listens(self) -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self._port))

    @contextmanager
    def _kill_dispatcher(self, _: str) -> Iterator[None]:
        with self._clock.stopped():
            self._end("dispatcher", signal.SIGKILL)
            yield
            self.revive()
            wait_for(self._dispatcher_listens, "the dispatcher to come back")

    @contextmanager
    def _restore(self, _: str) -> Iterator[None]:
        with self._kill_dispatcher(_):
            yield
            self._cluster.run("colo", "restore")

    @contextmanager
    def _restart_slurmctld(self, _: str) -> Iterator[None]:
        """It is over at once, since nothing else can be done or seen meanwhile."""
        with self._clock.stopped():
            self._end("slurmctld", signal.SIGTERM)
            time.sleep(self._rng.uniform(0, 1))
            self.revive()
            wait_for(lambda: not self._cluster.run("squeue").returncode, "slurmctld to come back")
        yield

    @contextmanager
    def _kill_watcher(self, node: str) -> Iterator[None]:
        self._end(f"watcher-{node}", signal.SIGKILL)
        yield
        self.revive()

    @contextmanager
    def _hang_watcher(self, node: str) -> Iterator[None]:
        watcher = supervisor.running(self._sandbox.folder, f"watcher-{node}")
        with suppress(psutil.NoSuchProcess):
            if watcher:
                watcher.suspend()
        yield
        with suppress(psutil.NoSuchProcess):
            if watcher:
                watcher.resume()

    @contextmanager
    def _kill_mps(self, node: str) -> Iterator[None]:
        for process in processes(self._sandbox, "mps_control -d"):
            with suppress(psutil.Error):
                if process.environ().get("SLURMD_NODENAME") == node:
                    process.kill()
                    break
        yield

    @contextmanager
    def _device(self, word: str, node: str) -> Iterator[None]:
        file = self._sandbox.folder / f"run/{node}.faults"
        file.write_text(word)
        yield
        file.unlink()

    def _set_state(self, node: str, *changes: str) -> None:
        self._cluster.run("scontrol", "update", f"NodeName={node}", *changes)

    @contextmanager
    def _drain(self, node: str) -> Iterator[None]:
        self._set_state(node, "State=DRAIN", "Reason=chaos")
        yield
        self._set_state(node, "State=UNDRAIN")

    @contextmanager
    def _power_down(self, node: str) -> Iterator[None]:
        """Slurm waits for the node to be idle. Only a job wakes it again."""
        self._set_state(node, "State=POWER_DOWN_ASAP", "Reason=chaos")
        yield
        self._set_state(node, "State=UNDRAIN")

    def _small(self) -> Order:
        return chaos_jobs.small(self._rng, self._rng.choice(self._cluster.uids))

    @contextmanager
    def _jobs(self, *orders: Order) -> Iterator[list[str]]:
        """Jobs that belong to a fault, and end with it."""
        jobs = [job for order in orders if (job := self._queue.submit(order))]
        yield jobs
        self._cluster.run("scancel", "--quiet", *jobs)

    @contextmanager
    def _reservation(self, node: str, *terms: str) -> Iterator[str]:
        name, run = f"chaos{next(self._serial)}", self._cluster.run
        where = f"ReservationName={name}", f"Nodes={node}"
        self._cluster.ask("scontrol", "create", *where, "Duration=60", *terms)
        yield name
        wait_for(lambda: not run("scontrol", "delete", where[0]).returncode, f"{name} to empty")

    @contextmanager
    def _reserve(self, node: str) -> Iterator[None]:
        order = replace(self._small(), limit_min=5)
        terms = f"Users={pwd.getpwuid(order.uid).pw_name}", "StartTime=now", "Flags=IGNORE_JOBS"
        with self._reservation(node, *terms) as name, self._jobs(replace(order, reservation=name)):
            yield

    @contextmanager
    def _maintain(self, node: str) -> Iterator[None]:
        """Mostly one that lies ahead, so that only short jobs may start."""
        start = self._rng.choice(("now", "now+10minutes", "now+10minutes"))
        with self._reservation(node, "Users=root", f"StartTime={start}", "Flags=MAINT,IGNORE_JOBS"):
            yield

    @contextmanager
    def _block(self, _: str) -> Iterator[None]:
        """It needs all the GPUs or all the CPUs of the node that is never empty."""
        order = replace(self._small(), node=_NODES[0])
        with self._jobs(self._rng.choice((replace(order, gpus=GPUS), replace(order, cpus=32)))):
            yield

    @contextmanager
    def _preempt(self, node: str) -> Iterator[None]:
        """Scavengers take all but one of the node's GPUs, and an urgent job soon needs more."""
        order = replace(self._small(), colo=chaos_jobs.WHOLE, node=node)
        low = replace(order, qos=SCAVENGER, script="exec sleep 120")
        urgent = replace(order, qos=URGENT, gpus=2, begin_s=int(time.time()) + 6)
        with self._jobs(*[low] * (GPUS - 1), urgent):
            yield

    def _evict(self, node: str) -> AbstractContextManager[Poll]:
        """An owner wakes beside its borrower."""
        queue, tag = self._queue, f"lent{next(self._serial)}"
        order = chaos_jobs.borrower(self._rng.choice(self._cluster.uids), node, tag)
        borrower = queue.submit(order, "--hold") or ""
        queue.spared |= {borrower, queue.submit(chaos_jobs.owner(order, borrower, tag)) or ""}
        return self._interrupt("eviction", node, tag)

    def _swap(self, node: str) -> AbstractContextManager[Poll]:
        """Idle owners fill a node, and wake beside a borrower that may not be requeued."""
        queue, tag = self._queue, f"swapped{next(self._serial)}"
        owner = chaos_jobs.sleeper(self._rng.choice(self._cluster.uids), node, 25, f"{tag}.warned")
        script = f"exec {chaos_jobs.STIRRER} train 40 30"
        colo, begin_s = "--colo --colo-mem=41G --colo-util=5", int(time.time()) + 6
        borrower = replace(owner, colo=colo, script=script, begin_s=begin_s)
        queue.spared |= {queue.submit(order) or "" for order in (*[owner] * GPUS, borrower)}
        return self._interrupt("swap", node, tag)

    def _recall(self, node: str) -> AbstractContextManager[Poll]:
        """A short job needs all of a node, on which a job of one or two nodes has a lease."""
        queue, tag = self._queue, f"leased{next(self._serial)}"
        order = replace(self._small(), gpus=GPUS, limit_min=1, node=node)
        waiter, node_count = queue.submit(order, "--hold") or "", self._rng.choice((1, 2))
        holder = chaos_jobs.leaseholder(order.uid, node_count, node, waiter, tag)
        queue.spared |= {waiter, queue.submit(holder) or ""}
        return self._interrupt("recall", node, tag)

    @contextmanager
    def _interrupt(self, what: str, node: str, tag: str) -> Iterator[Poll]:
        """A job's warning is the cue to kill a service."""
        victim, warned = self._rng.choice(("dispatcher", "watcher")), self._cluster.work / tag
        back_s = math.inf

        def poll() -> bool:
            nonlocal back_s
            if back_s == math.inf and warned.with_suffix(".warned").exists():
                kill = self._kill_dispatcher if victim == "dispatcher" else self._kill_watcher
                away.enter_context(kill(node))
                back_s = time.monotonic() + 4
                self.interrupted[f"{victim} in {what}"] += 1
            return time.monotonic() > back_s

        with ExitStack() as away:
            yield poll

    @contextmanager
    def _update(self, _: str) -> Iterator[None]:
        """Its owner changes a waiting job, or if there is none, a new one that is held."""
        queue, node = self._queue, self._rng.choice(_NODES)
        waiting = queue.pick("PD")
        job = waiting or queue.submit(self._small(), "--hold")
        if job:
            order = queue.orders[job]
            changes = {
                "TimeLimit=3": replace(order, limit_min=3),
                "MinMemoryNode=2048": replace(order, mem_gib=2),
                "StartTime=now": replace(order, begin_s=None),
                "Nice=10": order,
                "JobName=renamed": order,
            }
            fits_anywhere = order.cpus == 1 and order.mem_gib <= 2 and not order.reservation
            placed = order.node or order.exclude or order.feature or order.node_count > 1
            if fits_anywhere and not placed:
                changes[f"ReqNodeList={node}"] = replace(order, node=node)
                changes[f"ExcNodeList={node}"] = replace(order, exclude=node)
                changes["Features=ssd"] = replace(order, feature="ssd")
            change = self._rng.choice(list(changes))
            if queue.as_owner(job, "scontrol", "update", f"JobId={job}", change):
                queue.orders[job] = changes[change]
        yield
        if job and not waiting:
            self._cluster.run("scontrol", "release", job)

    @contextmanager
    def _job(self, states: str, command: str, undo: str | None = None) -> Iterator[None]:
        if job := self._queue.pick(states):
            self._cluster.run(*command.split(), job)
        yield
        if job and undo:
            self._cluster.run(*undo.split(), job)
