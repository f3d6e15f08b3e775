"""Many jobs and many faults on a sandbox, judged by Slurm and /proc, never by our own records."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from colo_bench.chaos import jobs as chaos_jobs
from colo_bench.chaos.checks import Checks, Result
from colo_bench.chaos.faults import Faults, Poll, processes
from colo_bench.chaos.jobs import Order
from colo_bench.chaos.promise import Clock
from colo_bench.chaos.queue import Queue
from colo_bench.chaos.site import Cluster
from slurm_colo.sandbox.lifecycle import wait_for
from slurm_colo.sandbox.traffic import Traffic, free_port

_STEP_S = 1.3  # between faults, and between looks
_QUEUE = 30  # submissions wait while so many jobs are in the queue
_SETTLE_S = 30.0
_STRANDED_S = 150.0  # longer than a bound job can take to be parked again and retried
_PROGRESS = 25  # faults between two lines of progress


@dataclass(eq=False)
class _Standing:
    """A fault that is in force."""

    name: str
    claim: tuple[str | None, str]  # its part and its target
    until_s: float
    undo: ExitStack
    poll: Poll | None


class Chaos:
    def __init__(self, cluster: Cluster, seed: int, say: Callable[[str], None]) -> None:
        """`say` is told of progress, and of each violation as it is found."""
        self._cluster, self._rng, self._say = cluster, random.Random(seed), say
        self._draws = random.Random(seed)  # of faults alone, since timing sways the other draws
        self._clock = Clock()
        self._checks = Checks(cluster, self._clock, say)
        self._queue = Queue(
            cluster, self._rng, lambda why: self._checks.note("refused jobs", [why])
        )
        self._faults = Faults(cluster, self._queue, self._clock, self._rng)
        self._standing: list[_Standing] = []
        self._looked_s = 0.0

    def run(self, jobs: int, faults: int) -> Result:
        """Faults bring jobs of their own, beyond these."""
        result, port, submitted = self._checks.result, free_port(), 0
        server = self._spare(
            f"--colo-mem=4G --colo-slo=p99:60ms --colo-metrics={port}", f"serve --port {port}"
        )
        trainer = self._spare(
            "--colo-mem=8G --colo-util=100 --colo-slowdown=20", "train --seconds 86400"
        )
        with Traffic(port, rate_hz=5):
            wait_for(self._checks.stopped, "training to be paused")
            for done in range(1, faults + 1):
                self._inject()
                while submitted < done * jobs // faults and len(self._queue.orders) < _QUEUE:
                    self._submit()
                    submitted += 1
                self._step()
                if done % _PROGRESS == 0 or done == faults:
                    result.pauses_seen += bool(self._checks.stopped())
                    self._say(
                        f"{done} faults, {result.endings.total()} jobs ended, "
                        f"{len(self._queue.orders)} in the queue, "
                        f"{sum(map(len, result.violations.values()))} violations, "
                        f"longest wait beside room {result.longest_wait_s:.0f} s"
                    )
            self._undo(list(self._standing))
        self._finish(server, trainer)
        result.interrupted = self._faults.interrupted
        result.stopped_s = self._clock.stopped_s
        return result

    def _spare(self, options: str, program: str) -> str:
        """One of the two jobs that keep training paused to the end."""
        script = f"exec colo emulate {program}"
        order = Order(self._cluster.uids[0], f"--colo {options}", script, node="n1")
        job = self._queue.submit(order) or ""
        self._queue.spared.add(job)
        return job

    def _submit(self) -> None:
        uid = self._rng.choice(self._cluster.uids)
        kind, order = chaos_jobs.draw(self._rng, uid, preempts=self._cluster.preempts)
        self._record(f"job {self._queue.submit(order)}: {kind}")

    def _inject(self) -> None:
        taken = {each.claim for each in self._standing if each.claim[0]}
        free = {
            (name, target): kind.weight / len(kind.targets)
            for name, kind in self._faults.kinds.items()
            for target in kind.targets
            if (kind.part, target) not in taken
        }
        name, target = self._draws.choices(list(free), list(free.values()))[0]
        kind, undo = self._faults.kinds[name], ExitStack()
        self._record(f"{name} {target}")
        poll = undo.enter_context(kind.inject(target))
        until_s = time.monotonic() + kind.hold_s(self._draws)
        self._standing.append(_Standing(name, (kind.part, target), until_s, undo, poll))
        self._checks.result.faults[name] += 1

    def _undo(self, faults: list[_Standing]) -> None:
        for fault in faults:
            self._standing.remove(fault)
            fault.undo.close()
            self._record(f"undone: {fault.name} {fault.claim[1]}")

    def _record(self, line: str) -> None:
        with (self._cluster.sandbox.folder / "log/chaos.log").open("a") as log:
            print(time.strftime("%H:%M:%S"), line.rstrip(), file=log)

    def _step(self) -> None:
        time.sleep(max(0, self._looked_s + _STEP_S - time.monotonic()))
        self._looked_s = time.monotonic()
        if crashed := self._checks.crashed():
            self._checks.note("crashed daemons", (f"{n} at {time.strftime('%T')}" for n in crashed))
            self._faults.revive()
            wait_for(lambda: not self._checks.crashed(), "the daemons to come back")
        self._undo(
            [e for e in self._standing if (e.poll and e.poll()) or e.until_s <= self._looked_s]
        )
        self._checks.look(self._queue.orders)

    def _finish(self, server: str, trainer: str) -> None:
        checks, orders = self._checks, self._queue.orders
        self._cluster.ask("scancel", server)
        self._watch(lambda: orders.keys() - {trainer}, _STRANDED_S)
        checks.note("stopped processes", self._watch(checks.stopped, _SETTLE_S))
        self._cluster.ask("scancel", trainer)
        for job_id in self._watch(lambda: set(orders), _SETTLE_S):
            record = self._cluster.run("scontrol", "-o", "show", "job", job_id).stdout
            checks.note("stranded or lost jobs", [job_id], record)
        checks.note("stray MPS daemons", self._watch(self._mps_daemons, _SETTLE_S))
        drained = self._cluster.ask("sinfo", "-hNt", "drain,down", "-o", "%N: %E")
        checks.note("drained nodes", drained.splitlines())

    def _mps_daemons(self) -> set[str]:
        return {str(process.pid) for process in processes(self._cluster.sandbox, "mps_control")}

    def _watch(self, find: Callable[[], set[str]], patience_s: float) -> set[str]:
        """Go on checking until nothing is found, or no less for so long. Returns what is left."""
        fewest, since_s = None, time.monotonic()
        while (left := find()) and time.monotonic() < since_s + patience_s:
            if fewest is None or len(left) < fewest:
                fewest, since_s = len(left), time.monotonic()
            self._step()
        return left
