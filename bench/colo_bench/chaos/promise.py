"""The promise: a job that would start now without --colo starts within 30 s with it.

A job would start if enough nodes that it may use have its CPUs, its memory and enough GPUs that are
vacant, or that only jobs hold which it preempts. Each such GPU has a clock for the job, which runs
until the GPU is taken. So a job may lose any number of GPUs to others, but none may idle beside it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations

from colo_bench.chaos.jobs import Order
from colo_bench.chaos.site import REQUEUE_DELAY_S, SCAVENGER, URGENT
from colo_bench.chaos.view import Job, View

PROMISED_S = 30

KEPT_NUMBER = "kept their GPU number on Slurm 22.05"
UNLIKE_NUMBERS = "found other GPU numbers vacant on each node"
FAULTY_GPU = "waited beside a GPU reported as faulty"
REQUEUED = "waited out Slurm's delay after a requeue"
BEHIND_RESTORED = "queued in Slurm behind a restored job that waited for their node"


class Clock:
    """Stands still while a fault has the dispatcher or slurmctld away."""

    def __init__(self) -> None:
        self.stops, self.stopped_s, self._since_s = 0, 0.0, 0.0

    def read_s(self) -> float:
        return (self._since_s if self.stops else time.monotonic()) - self.stopped_s

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self.stops:
            self._since_s = time.monotonic()
        self.stops += 1
        try:
            yield
        finally:
            self.stops -= 1
            if not self.stops:
                self.stopped_s += time.monotonic() - self._since_s


@dataclass(frozen=True)
class Opening:
    job_id: str
    node: str
    gpu: int
    excuse: str | None  # a known exception that keeps the job from this GPU


_Chance = tuple[Opening, tuple[str, ...]]  # with all the nodes that the job would take for it


class Judge:
    def __init__(self, *, keeps_numbers: bool) -> None:
        self._keeps_numbers = keeps_numbers
        self._since_s: dict[Opening, float] = {}
        self._held: dict[str, Job] = {}  # as last seen with GPUs: a completing job lists none

    def waits(
        self, view: View, orders: Mapping[str, Order], clock_s: float
    ) -> dict[Opening, float]:
        """Each GPU that a waiting job could have, and for how long that has been so."""
        self._held = {
            job_id: job if job.shards else self._held.get(job_id, job)
            for job_id, job in view.jobs.items()
            if job.holds and job_id in orders
        }
        openings = _behind_restored(list(self._chances(view, orders)), view, orders)
        self._since_s = {opening: self._since_s.get(opening, clock_s) for opening in openings}
        return {opening: clock_s - since_s for opening, since_s in self._since_s.items()}

    def _chances(self, view: View, orders: Mapping[str, Order]) -> Iterator[_Chance]:
        tenants: dict[tuple[str, int], list[Order]] = defaultdict(list)
        for job_id, job in self._held.items():
            for place in job.shards:
                tenants[place].append(orders[job_id])
        licences = {orders[job_id].licence for job_id in self._held} - {None}
        for job_id, job in view.jobs.items():
            order = orders.get(job_id)
            if not (order and order.colo and _is_ready(job, order, view.now_s)):
                continue
            vacant = {
                node: {
                    gpu
                    for gpu in view.nodes[node].shards
                    if all((order.qos, t.qos) == (URGENT, SCAVENGER) for t in tenants[node, gpu])
                }
                for node in (() if order.licence in licences else _nodes_for(order, view))
            }
            roomy = [node for node, gpus in vacant.items() if len(gpus) >= order.gpus]
            for nodes in combinations(roomy, order.node_count):
                common = set.intersection(*(vacant[node] for node in nodes))
                for node, gpu in [(name, gpu) for name in nodes for gpu in vacant[name]]:
                    excuse = self._excuse(job, order, gpu, common, view.now_s)
                    yield Opening(job_id, node, gpu, excuse), nodes

    def _excuse(
        self, job: Job, order: Order, gpu: int, common: set[int], now_s: float
    ) -> str | None:
        """`common`: the GPU numbers that are vacant on all of the nodes."""
        if job.requeued_s and now_s <= job.requeued_s + REQUEUE_DELAY_S + 1:
            return REQUEUED
        if gpu not in common or len(common) < order.gpus:
            return UNLIKE_NUMBERS
        if self._keeps_numbers and job.numbers and not {gpu} <= job.numbers <= common:
            return KEPT_NUMBER
        return None


def _behind_restored(
    chances: list[_Chance], view: View, orders: Mapping[str, Order]
) -> Iterator[Opening]:
    """Slurm keeps a node for a job in its own queue that lacks room, with or without --colo."""
    rank = {job_id: (-job.priority, int(job_id)) for job_id, job in view.jobs.items()}
    lacking = orders.keys() - {each.job_id for each, _ in chances if not each.excuse}
    kept = [
        (node, rank[job_id])
        for job_id, job in view.jobs.items()
        if job_id in lacking and _is_ready(job, orders[job_id], view.now_s)
        for node in job.awaits
    ]
    for each, nodes in chances:
        behind = any(node in nodes and ahead < rank[each.job_id] for node, ahead in kept)
        yield replace(each, excuse=BEHIND_RESTORED) if behind and not each.excuse else each


def _is_ready(job: Job, order: Order, now_s: float) -> bool:
    held = job.reason.startswith("JobHeld")
    too_late = order.deadline_s and _end_s(order, now_s) > order.deadline_s
    return job.state == "PENDING" and not (held or too_late) and now_s >= (order.begin_s or 0)


def _end_s(order: Order, now_s: float) -> float:
    return now_s + 60 * (order.limit_min or math.inf)


def _nodes_for(order: Order, view: View) -> Iterator[str]:
    for name, node in view.nodes.items():
        wanted = order.node in (None, name) and order.exclude != name
        fits = order.cpus <= node.free_cpus and 1024 * order.mem_gib <= node.free_mem_mib
        equipped = not order.feature or order.feature in node.features
        if node.in_service and wanted and fits and equipped and _is_admitted(order, name, view):
            yield name


def _is_admitted(order: Order, node: str, view: View) -> bool:
    now_s, end_s = view.now_s, _end_s(order, view.now_s)
    if order.reservation:
        own = view.reservations.get(order.reservation)
        return bool(own and own.node == node and own.start_s <= now_s and end_s <= own.end_s)
    others = (each for each in view.reservations.values() if each.node == node)
    return not any(each.start_s <= end_s and now_s <= each.end_s for each in others)
