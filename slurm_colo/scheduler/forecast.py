"""Each waiting job's place in the queue, and when it may start."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable

from slurm_colo.scheduler.snapshot import PoolJob, Snapshot

_FORESEEN = 1000  # jobs in a partition


def forecast(snapshot: Snapshot, queue: Iterable[PoolJob]) -> dict[str, tuple[int, int | None]]:
    """By job id. `queue`: the jobs that wait for room, in order.

    It takes each job to need empty GPUs, and to run to its time limit, so most start sooner.
    """
    free_s = {
        (node.name, gpu): math.inf if gpu in node.held_whole else snapshot.now_s
        for node in snapshot.nodes
        for gpu in node.pool_gpus
        if node.usable or node.asleep
    }
    for each in snapshot.jobs:
        if not each.job.parked(snapshot.now_s):
            began_s = each.binding.bound_s if each.binding else each.job.eligible_s
            gpus = each.picked or (each.binding.places if each.binding else ())
            for gpu in filter(free_s.__contains__, gpus):
                free_s[gpu] = max(free_s[gpu], began_s + _length_s(each))
    partitions = {node.name: node.partitions for node in snapshot.nodes}
    tickets = {each.stands_for: each.job.start_s for each in snapshot.tickets}
    heaps: dict[str, list[float]] = {}
    places: Counter[str] = Counter()
    found = {}
    for each in queue:
        job, count = each.job, each.request.all_gpus if each.request else 1
        if job.partition not in heaps:
            own = (s for (node, _), s in free_s.items() if partitions[node] & {*job.partitions})
            heaps[job.partition] = sorted(own)
        heap, start_s = heaps[job.partition], math.inf
        places[job.partition] += 1
        if count <= len(heap) and places[job.partition] <= _FORESEEN:
            start_s = max(heapq.heappop(heap) for _ in range(count))
            for _ in range(count):
                heapq.heappush(heap, start_s + _length_s(each))
        start_s = tickets.get(job.job_id) or start_s  # Slurm's backfill knows of ordinary jobs
        found[job.job_id] = places[job.partition], int(start_s) if start_s < math.inf else None
    return found


def _length_s(each: PoolJob) -> float:
    return 60 * (each.job.time_limit_min or math.inf)
