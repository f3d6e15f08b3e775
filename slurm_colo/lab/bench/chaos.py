"""Many jobs and many faults on a sandbox, judged by Slurm and /proc, never by our own records."""

import random
import re
import shlex
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from slurm_colo.lab.bench.chaos_faults import Faults, processes
from slurm_colo.lab.sandbox.lifecycle import Sandbox, wait_for
from slurm_colo.lab.sandbox.traffic import Traffic, free_port
from slurm_colo.model import ColoError

_QUEUE = 24  # submissions wait while so many jobs do
_SETTLE_S = 30.0
_STRANDED_S = 150.0  # longer than a bound job can take to be parked again and retried
_CHECKS = (
    "stopped processes",
    "drained nodes",
    "overbooked GPUs",
    "jobs without a GPU",
    "stranded or lost jobs",
    "stray MPS daemons",
)


@dataclass
class Result:
    faults: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)  # how the jobs ended
    pauses_seen: int = 0
    violations: dict[str, set[str]] = field(default_factory=lambda: {c: set() for c in _CHECKS})


def _job(rng: random.Random) -> str:
    util, gib, seconds = rng.choice((10, 25, 40, 90)), rng.choice((2, 10, 30)), rng.randint(1, 5)
    declared = f"--colo --colo-mem={gib + 1}G --colo-util={util}"
    options = rng.choices(
        [f"{declared} --gres=gpu:1", f"{declared} --gres=gpu:2", "--colo", "--gres=gpu:1"],
        [14, 1, 2, 3],
    )[0]
    return f"{options} --wrap 'colo emulate train --util {util} --mem {gib}G --seconds {seconds}'"


class Chaos:
    def __init__(self, sandbox: Sandbox, seed: int) -> None:
        self._sandbox, self._rng = sandbox, random.Random(seed)
        self._submitted: list[str] = []
        self._result = Result()

    def run(self, jobs: int, faults: int, advance: Callable[[], None]) -> Result:
        """`advance` is called after each fault."""
        port = free_port()
        server = self._submit(
            f"--colo --colo-mem=4G --colo-slo=p99:60ms --colo-metrics={port} -w n1 "
            f"--wrap 'colo emulate serve --port {port}'"
        )
        trainer = self._submit(
            "--colo --colo-mem=8G --colo-util=100 --colo-slowdown=20 -w n1 "
            "--wrap 'colo emulate train --seconds 86400'"
        )
        kinds = Faults(self._sandbox, random.Random(self._rng.random()), {server, trainer}).kinds
        with Traffic(port, rate_hz=5):
            wait_for(self._stopped, "training to be paused")
            for done in range(faults):
                name = self._rng.choice(list(kinds))
                batch = [
                    _job(self._rng)
                    for _ in range(done * jobs // faults, (done + 1) * jobs // faults)
                ]
                self._drain_to(_QUEUE)
                # Half of a batch meets the fault on its way in, and half finds it there.
                early = len(batch) if name == "slurmctld restarted" else len(batch) // 2
                for options in batch[:early]:
                    self._submit(options)
                with kinds[name]():
                    for options in batch[early:]:
                        self._submit(options)
                    time.sleep(self._rng.uniform(0.2, 2))
                self._result.faults[name] += 1
                self._check_allocations()
                advance()
        self._finish(server, trainer)
        return self._result

    def _finish(self, server: str, trainer: str) -> None:
        found = self._result.violations
        self._ask("scancel", server)
        self._drain_to(1)
        found["stopped processes"] |= self._lasting(self._stopped)
        self._ask("scancel", trainer)
        found["stranded or lost jobs"] |= self._lasting(self._queued)
        found["stray MPS daemons"] |= self._lasting(
            lambda: {str(process.pid) for process in processes(self._sandbox, "mps_control")}
        )
        found["drained nodes"] |= set(self._ask("sinfo", "-hR", "-o", "%N: %E").splitlines())
        listing = self._ask("squeue", "-h", "-t", "all", "-o", "%i %T").splitlines()
        states = dict(line.split() for line in listing)
        found["stranded or lost jobs"] |= set(self._submitted) - states.keys()
        self._result.endings.update(states.get(job, "LOST") for job in self._submitted[2:])

    def _drain_to(self, count: int) -> None:
        """Watch the allocations until so few jobs are left, or until none has left for long."""
        fewest, since_s = None, time.monotonic()
        while (left := len(self._queued())) > count and time.monotonic() < since_s + _STRANDED_S:
            if fewest is None or left < fewest:
                fewest, since_s = left, time.monotonic()
            self._check_allocations()
            time.sleep(0.5)

    def _check_allocations(self) -> None:
        self._result.pauses_seen += bool(self._stopped())
        booked: Counter[str] = Counter()
        for record in self._ask("scontrol", "-do", "show", "job").splitlines():
            if re.search(r" JobState=(RUNNING|SUSPENDED) .* Partition=colo ", record):
                node = re.findall(r" NodeList=(\S+)", record)[0]
                held = re.findall(r"shard:g(\d+):(\d+)", re.findall(r"JOB_GRES=(\S*)|$", record)[0])
                for number, shards in held:
                    booked[f"{node} GPU {number}"] += int(shards)
                if not held:
                    self._result.violations["jobs without a GPU"].add(record.split()[0])
        self._result.violations["overbooked GPUs"] |= {g for g, n in booked.items() if n > 100}

    def _stopped(self) -> set[str]:
        stopped = set()
        for process in processes(self._sandbox):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    stopped.add(str(process.pid))
        return stopped

    def _queued(self) -> set[str]:
        return set(self._ask("squeue", "-h", "-o", "%i").split())

    def _lasting(self, look: Callable[[], set[str]]) -> set[str]:
        with suppress(ColoError):
            wait_for(lambda: not look(), "calm", _SETTLE_S)
        return look()

    def _submit(self, options: str) -> str:
        self._submitted.append(self._ask("sbatch", "--parsable", *shlex.split(options)).strip())
        return self._submitted[-1]

    def _ask(self, *command: str) -> str:
        return self._sandbox.must_run(*command).stdout
