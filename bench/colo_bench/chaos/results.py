"""`colo bench results`: scripts with results share a crowded cluster, under faults.

Each is judged by its files, its log and its dependants, against a twin without --colo.
"""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from colo_bench.chaos import scripts
from colo_bench.chaos.checks import drained, stopped
from colo_bench.chaos.faults import Faults, Kind, Poll
from colo_bench.chaos.injector import Injector
from colo_bench.chaos.jobs import Order, sleeper
from colo_bench.chaos.promise import Clock
from colo_bench.chaos.queue import Queue
from colo_bench.chaos.site import GPUS, POOL, Cluster
from colo_bench.chaos.twins import Twins

_STEP_S = 1.3
_SHARING, _IN_ALL = 14, 20  # pairs at a time
_STRANDED_S = 240.0
_OWNER_S = 90  # a borrower that cannot be swapped waits for its end
_PLAIN_NODE = f"n{len(POOL) + 1}"
_ENDED = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"
_OF_SERVICES = (
    *("dispatcher killed", "watcher killed", "watcher hung"),
    *("MPS cannot start", "MPS fault"),
)
# It holds a little and lends the rest. When told to, it takes half of its GPU back, and then ends.
_OWNER = """colo emulate train --util 0 --mem 3G --seconds 86400 &
    until [ -e wake.$SLURM_JOB_ID ]; do sleep 0.3; done
    colo emulate train --util 5 --mem 36G --seconds 4; kill $!"""


@dataclass
class Tally:
    faults: Counter[str] = field(default_factory=Counter)
    pairs: int = 0
    in_swaps: int = 0  # faults on a node where an owner was waiting for its memory
    cuts: Counter[str] = field(default_factory=Counter)  # by their logs' words
    differences: list[str] = field(default_factory=list)


class Results:
    def __init__(self, cluster: Cluster, seed: int, say: Callable[[str], None]) -> None:
        self._cluster, self._rng, self._say = cluster, random.Random(seed), say
        self._scripts = random.Random(seed)
        self._queue = Queue(cluster, self._rng, say)
        self._faults = Faults(cluster, self._queue, Clock(), self._rng)
        kinds = {name: self._faults.kinds[name] for name in _OF_SERVICES} | {
            "slurmctld restarted": Kind(self._restart_slurmctld, weight=1),
            "owner grows": Kind(self._grow, weight=12 * (not cluster.swaps)),
            "job requeued": Kind(self._requeue, weight=1),
            "job suspended": Kind(self._suspend),
            "neighbour cancelled": Kind(lambda n: self._neighbour(n, "TERM"), None, tuple(POOL)),
            "neighbour killed": Kind(lambda n: self._neighbour(n, "KILL"), None, tuple(POOL)),
        }
        self._injector = Injector(kinds, seed, cluster.record)
        self._pairs: list[Twins] = []
        self._names = (f"pair{number}" for number in itertools.count())
        self._states: dict[str, str] = {}
        self._owners: dict[str, str] = {}  # by node
        self._tally = Tally(self._injector.counts)

    def run(self, faults: int, sharing: int = _SHARING) -> Tally:
        tally = self._tally
        while (done := tally.faults.total() + 1) <= faults:
            self._keep_owners()
            if sum(pair.sharing for pair in self._pairs) < sharing and len(self._pairs) < _IN_ALL:
                uid, node = self._rng.choice(self._cluster.uids), self._rng.choice(list(POOL))
                script = scripts.draw(self._scripts, swaps=self._cluster.swaps)
                self._pairs.append(Twins(self._cluster, uid, script, next(self._names), node))
            waking = {path.suffixes[0][1:] for path in self._cluster.work.glob("waking.*")}
            tally.in_swaps += self._injector.inject() in waking
            self._step()
            if done % 50 == 0 and done == tally.faults.total():
                self._say(f"{done} faults, {tally.pairs} pairs, {len(tally.differences)} differ")
        self._injector.undo(everything=True)
        self._cluster.run("scancel", *self._owners.values())
        before: list[int] = []
        since_s = time.monotonic()
        while self._pairs and time.monotonic() < since_s + _STRANDED_S:
            self._step()
            if (runs := [pair.twin_runs for pair in self._pairs]) != before:
                before, since_s = runs, time.monotonic()
        tally.differences += [f"{pair.shared.folder.name} is stranded" for pair in self._pairs]
        tally.differences += [f"drained: {each}" for each in drained(self._cluster)]
        tally.differences += [f"process {pid} is stopped" for pid in stopped(self._cluster)]
        return tally

    def _keep_owners(self) -> None:
        """On all but one GPU of each node, so that a job that was set back has somewhere to go."""
        for node, number in itertools.product(POOL, range(GPUS - 1)):
            job_id = self._owners.get(key := f"{node}.{number}")
            if job_id and self._cluster.swaps and self._states.get(job_id) in _ENDED[1:]:
                self._differs(f"owner {job_id} ended as {self._states[job_id]}")
            if not job_id or self._states.get(job_id) in _ENDED:
                colo = f"--colo --requeue --colo-util=5 --colo-profile=owner{next(self._names)}"
                order = Order(self._rng.choice(self._cluster.uids), colo, _OWNER, node=node)
                if self._cluster.swaps:
                    order = sleeper(order.uid, node, _OWNER_S, f"waking.{node}.$SLURM_JOB_ID")
                self._owners[key] = self._queue.submit(order) or ""

    def _step(self) -> None:
        time.sleep(_STEP_S)
        self._injector.undo()
        listed = self._cluster.run("squeue", "-h", "-t", "all", "-o", "%i %T").stdout
        self._states |= dict(line.split() for line in listed.splitlines())
        for pair in list(self._pairs):
            if all(self._states.get(job_id) in _ENDED for job_id in pair.job_ids):
                self._judge(pair)

    def _judge(self, pair: Twins) -> None:
        differences = pair.go_on(self._states, _PLAIN_NODE)
        if differences is None:
            return
        self._pairs.remove(pair)
        self._tally.pairs += 1
        log = (pair.shared.folder / "log").read_text()
        causes = {"borrowed": "evicted", "ran out of GPU": "out of memory", "lease has": "lease"}
        self._tally.cuts.update({name: log.count(words) for words, name in causes.items()})
        self._tally.cuts["all"] += len(pair.shared.cuts())
        if differences:
            self._differs(f"{pair.shared.folder.name}: {'; '.join(differences)}")

    def _differs(self, how: str) -> None:
        self._tally.differences.append(how)
        self._say(f"DIFFERENCE {how}")

    def _running(self, suits: Callable[[scripts.Script], bool]) -> str | None:
        jobs = [
            pair.job_ids[0]
            for pair in self._pairs
            if pair.sharing and suits(pair.script)
            if self._states.get(pair.job_ids[0]) == "RUNNING"
        ]
        return self._rng.choice(jobs) if jobs else None

    @contextmanager
    def _grow(self, _: str) -> Iterator[None]:
        """Beside a borrower, if there is one."""
        status = self._cluster.sandbox.status()
        owners = [
            job.job_id
            for gpu in (status.gpus if status else ())
            for job in gpu.jobs
            if job.job_id in self._owners.values() and gpu.lent_mib
        ]
        if owners:
            (self._cluster.work / f"wake.{self._rng.choice(owners)}").touch()
        yield

    @contextmanager
    def _requeue(self, _: str) -> Iterator[None]:
        """Slurm's own requeue lets the line after an `srun` run, so such scripts are spared."""
        if job_id := self._running(lambda each: each.restartable and "srun" not in each.text):
            self._cluster.run("scontrol", "requeue", "Incomplete", job_id)
        yield

    def _restart_slurmctld(self, target: str) -> AbstractContextManager[Poll | None]:
        """Only while no script may be calling `srun`, which that fails with or without --colo."""
        exposed = {p.job_ids[0] for p in self._pairs if p.sharing and "srun" in p.script.text}
        if exposed.intersection(self._cluster.ask("squeue", "-ht", "R", "-o", "%i").split()):
            self._tally.faults["slurmctld restarted"] -= 1
            return nullcontext()
        return self._faults.kinds["slurmctld restarted"].inject(target)

    @contextmanager
    def _suspend(self, _: str) -> Iterator[None]:
        """A script with job control takes Slurm's own suspension for Ctrl-Z."""
        if job_id := self._running(lambda script: "set -m" not in script.text):
            self._cluster.run("scontrol", "suspend", job_id)
        yield
        if job_id:
            self._cluster.run("scontrol", "resume", job_id)

    @contextmanager
    def _neighbour(self, node: str, signal: str) -> Iterator[None]:
        """It takes far more of the GPU than it said, and dies with work queued."""
        script = "exec colo emulate train --util 100 --mem 1G --queue-ms 200 --seconds 60"
        colo = "--colo --colo-mem=1G --colo-util=5"
        uid = self._rng.choice(self._cluster.uids)
        job_id = self._queue.submit(Order(uid, colo, script, node=node))
        yield
        self._cluster.run("scancel", "-ftR", f"--signal={signal}", job_id or "")
        self._cluster.run("scancel", job_id or "")
