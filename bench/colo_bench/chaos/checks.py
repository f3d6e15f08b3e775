"""What the chaos run looks for, in Slurm and in /proc, and what it has found."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from colo_bench.chaos import promise
from colo_bench.chaos.faults import processes
from colo_bench.chaos.jobs import Order
from colo_bench.chaos.site import Cluster
from colo_bench.chaos.view import View, look
from slurm_colo.sandbox import supervisor

_CHECKS = (
    "late starts",
    "stranded or lost jobs",
    "refused jobs",
    "harmed ordinary jobs",
    "stopped processes",
    "drained nodes",
    "overbooked GPUs",
    "jobs without a GPU",
    "crashed daemons",
    "stray MPS daemons",
)
_GPU_GIB = 80
_DECLARED = re.compile(r"--colo-mem=(\d+)G")
_BORROWS = re.compile(r"limit_mib=[1-9]")  # in its AdminComment
_EXCEPTIONS = (
    promise.KEPT_NUMBER,
    promise.UNLIKE_NUMBERS,
    promise.FAULTY_GPU,
    promise.REQUEUED,
    promise.BEHIND_RESTORED,
)


@dataclass
class Result:
    faults: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)  # how the jobs ended
    interrupted: Counter[str] = field(default_factory=Counter)  # as in Faults
    pauses_seen: int = 0
    stopped_s: float = 0.0  # for how long the promise's clock stood still
    longest_wait_s: float = 0.0  # of a job that would have started, and had no known exception
    violations: dict[str, set[str]] = field(default_factory=lambda: {c: set() for c in _CHECKS})
    exceptions: dict[str, set[str]] = field(default_factory=lambda: {e: set() for e in _EXCEPTIONS})


def stopped(cluster: Cluster) -> set[str]:
    """But for a watcher that a fault has hung."""
    pids = set()
    for process in processes(cluster.sandbox):
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_STOPPED and "watcher" not in process.cmdline():
                pids.add(str(process.pid))
    return pids


def drained(cluster: Cluster) -> list[str]:
    return cluster.ask("sinfo", "-hNt", "drain,down", "-o", "%N: %E").splitlines()


class Checks:
    def __init__(self, cluster: Cluster, clock: promise.Clock, say: Callable[[str], None]) -> None:
        self._cluster, self._clock, self._say = cluster, clock, say
        self._judge = promise.Judge(keeps_numbers=cluster.release.startswith("22.05"))
        self.result = Result()

    def note(self, check: str, found: Iterable[str], detail: str = "") -> None:
        for each in sorted(set(found) - self.result.violations[check]):
            self.result.violations[check].add(each)
            self._say(f"VIOLATION {check}: {each} {detail}".rstrip())

    def look(self, orders: dict[str, Order]) -> None:
        """Check the cluster as it is now. Jobs that have ended leave `orders`."""
        view = look(self._cluster.ask, time.time())
        self._check_promise(view, orders)
        self._check_allocations(view, orders)
        self._count_endings(view, orders)

    def crashed(self) -> set[str]:
        names = () if self._clock.stops else ("dispatcher", "slurmctld")
        return {
            name for name in names if not supervisor.running(self._cluster.sandbox.folder, name)
        }

    def stopped(self) -> set[str]:
        return stopped(self._cluster)

    def _check_promise(self, view: View, orders: dict[str, Order]) -> None:
        result = self.result
        for opening, wait_s in self._judge.waits(view, orders, self._clock.read_s()).items():
            job_id, excuse, late = opening.job_id, opening.excuse, wait_s > promise.PROMISED_S
            if late and not excuse and job_id not in result.violations["late starts"]:
                excuse = promise.FAULTY_GPU if self._is_faulty(opening) else None
            if not excuse:
                result.longest_wait_s = max(result.longest_wait_s, wait_s)
            if excuse and (late or excuse == promise.REQUEUED):
                result.exceptions[excuse].add(job_id)
            elif late:
                where = f"could have had {opening.node} GPU {opening.gpu} for {wait_s:.0f} s"
                detail = f"{where}\n  {orders[job_id]}\n  {view.jobs[job_id].record}"
                self.note("late starts", [job_id], detail)

    def _is_faulty(self, opening: promise.Opening) -> bool:
        status = self._cluster.sandbox.status()
        gpus = status.gpus if status else []
        return any(
            (gpu.node, gpu.index) == (opening.node, opening.gpu) and not gpu.usable for gpu in gpus
        )

    def _check_allocations(self, view: View, orders: dict[str, Order]) -> None:
        booked: dict[tuple[str, int], dict[str, int]] = {}
        for job_id, job in view.jobs.items():
            if job.holds and job.state != "COMPLETING" and job_id in orders and orders[job_id].colo:
                for place, shards in job.shards.items():
                    booked.setdefault(place, {})[job_id] = shards
                if len(job.shards) < orders[job_id].gpus * orders[job_id].node_count:
                    self.note("jobs without a GPU", [job_id], job.record)
        # Just after its restart, slurmctld 22.05 may list a node without its shards.
        for (node, gpu), jobs in booked.items():
            owners = [orders[j] for j in jobs if not _BORROWS.search(view.jobs[j].record)]
            promised = sum(int(n) for each in owners for n in _DECLARED.findall(each.colo))
            offered = view.nodes[node].shards.get(gpu, math.inf)
            if promised > _GPU_GIB or sum(jobs.values()) > offered:
                self.note("overbooked GPUs", [f"{node} GPU {gpu} by jobs {' and '.join(jobs)}"])

    def _count_endings(self, view: View, orders: dict[str, Order]) -> None:
        for job_id, order in list(orders.items()):
            job = view.jobs.get(job_id)
            # One that failed on its warning is requeued once its watcher is back, or is lost.
            if job and (not job.ended or (order.must_complete and job.state == "FAILED")):
                continue
            del orders[job_id]
            self.result.endings[job.state if job else "LOST"] += 1
            if not job:
                self.note("stranded or lost jobs", [job_id], "is no longer in Slurm")
            elif order.must_complete and job.state != "COMPLETED":
                self.note("stranded or lost jobs", [job_id], job.record)
            elif not order.colo and job.state != "COMPLETED":
                self.note("harmed ordinary jobs", [job_id], job.record)
