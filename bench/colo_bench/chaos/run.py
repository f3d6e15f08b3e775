"""Many jobs and many faults on a sandbox, judged by Slurm and /proc, never by our own records."""

import random
import time
from collections.abc import Callable

from colo_bench.chaos import jobs as chaos_jobs
from colo_bench.chaos.checks import Checks, Result, drained
from colo_bench.chaos.faults import Faults, processes
from colo_bench.chaos.injector import Injector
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


class Chaos:
    def __init__(self, cluster: Cluster, seed: int, say: Callable[[str], None]) -> None:
        """`say` is told of progress, and of each violation as it is found."""
        self._cluster, self._rng, self._say = cluster, random.Random(seed), say
        self._clock = Clock()
        self._checks = Checks(cluster, self._clock, say)
        self._queue = Queue(
            cluster, self._rng, lambda why: self._checks.note("refused jobs", [why])
        )
        self._faults = Faults(cluster, self._queue, self._clock, self._rng)
        self._injector = Injector(self._faults.kinds, seed, cluster.record)
        self._checks.result.faults = self._injector.counts
        self._looked_s = 0.0

    def run(self, jobs: int, faults: int) -> Result:
        """Faults bring jobs of their own, beyond these."""
        result, port, submitted = self._checks.result, free_port(), 0
        server = self._spare(
            f"--colo-mem=4G --colo-slo=p99:60ms --colo-metrics={port}", f"serve --port {port}"
        )
        # Without the preload it is paused by signals, and so could be left stopped.
        options = "--colo-mem=8G --colo-util=100 --colo-slowdown=20 --colo-preload=no"
        trainer = self._spare(options, "train --seconds 86400")
        with Traffic(port, rate_hz=5):
            wait_for(self._checks.stopped, "training to be paused")
            for done in range(1, faults + 1):
                self._injector.inject()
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
            self._injector.undo(everything=True)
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
        self._cluster.record(f"job {self._queue.submit(order)}: {kind}")

    def _step(self) -> None:
        time.sleep(max(0, self._looked_s + _STEP_S - time.monotonic()))
        self._looked_s = time.monotonic()
        if crashed := self._checks.crashed():
            self._checks.note("crashed daemons", (f"{n} at {time.strftime('%T')}" for n in crashed))
            self._faults.revive()
            wait_for(lambda: not self._checks.crashed(), "the daemons to come back")
        self._injector.undo()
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
        checks.note("drained nodes", drained(self._cluster))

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
