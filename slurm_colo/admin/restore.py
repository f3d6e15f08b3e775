"""Giving parked jobs whole GPUs, with no help from the dispatcher or the watchers."""

import itertools
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.constraint import alike_gpus, allows
from slurm_colo.slurm.lost_shards import forgotten_before_s
from slurm_colo.slurm.records import Gpu, Job, Node
from slurm_colo.slurm.request import Request, read_request
from slurm_colo.slurm.tickets import is_ticket
from slurm_colo.slurm.topology import Switch


@dataclass
class Restoration:
    restored: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # by job id, the reason


class _Detour:
    """Names each job's GPUs, to keep it off those whose tenants Slurm has forgotten."""

    def __init__(
        self, nodes: list[Node], switches: list[Switch], jobs: list[Job], forgotten: set[Gpu]
    ) -> None:
        self._nodes, self._forgotten = nodes, forgotten
        self._groups = [each.nodes for each in switches]
        bindings = (job.binding for job in jobs if not job.parked(time.time()))
        self._ahead = Counter(gpu for each in bindings if each for gpu in each.places)

    def choose(self, job: Job, request: Request) -> tuple[list[int], str]:
        """The GPUs with the fewest jobs to wait for, and their nodes."""
        options = []
        for node in (node for node in self._nodes if allows(node, job, request)):
            numbers = job.pinned_gpus or node.pool_gpus
            safe = [gpu for gpu in numbers if (node.name, gpu) not in self._forgotten]
            gpus = sorted(safe, key=lambda gpu: self._ahead[node.name, gpu])
            if node.usable and len(gpus) >= request.gpus:
                options.append((self._ahead[node.name, gpus[request.gpus - 1]], gpus, node.name))
        offers = {name: gpus for _, gpus, name in sorted(options)}
        if not (found := alike_gpus(offers, request, self._groups * (request.node_count > 1))):
            raise ColoError(
                "since slurmctld restarted it would double-book every GPU that the job may use; "
                "restore again once a running job has ended"
            )
        names, gpus = found
        self._ahead.update(itertools.product(names.split(","), gpus))
        return gpus, names


def _forgotten_gpus(cluster: Cluster, jobs: list[Job], before_s: float) -> set[Gpu]:
    found = set()
    for job in (job for job in jobs if before_s and job.holds_nodes):
        with suppress(ColoError):  # it has just ended
            started_s, gpus = cluster.allocation(job)
            if started_s <= before_s:
                found.update(gpus)
    return found


def restore(settings: Settings) -> Restoration:
    cluster, partition, result = Cluster(), settings.slurm.partition, Restoration()
    if not partition:
        return result
    nodes, jobs = cluster.nodes(partition), cluster.jobs(partition)
    turns = itertools.cycle(sorted({gpu for node in nodes for gpu in node.pool_gpus}))
    config, detour = cluster.config(), None
    if forgotten := _forgotten_gpus(cluster, jobs, forgotten_before_s(config)):
        detour = _Detour(nodes, cluster.switches(partition, config), jobs, forgotten)
    with suppress(ColoError):  # they end by themselves too
        cluster.cancel([job for job in jobs if is_ticket(job)])
    for job in sorted(jobs, key=lambda job: (-job.priority, job.raw_id)):
        if not (job.parked(time.time()) or job.misdirected):
            continue
        try:
            request = read_request(job.comment)
            if request is None:
                raise ColoError("its --colo request is gone from AdminComment")
            cluster.demote(job)
            if detour:
                cluster.restore(job, request, *detour.choose(job, request))
            else:  # Slurm picks, but a request that names no GPU cannot span several
                spanning = itertools.islice(turns, request.gpus if request.gpus > 1 else 0)
                cluster.restore(job, request, job.pinned_gpus or set(spanning))
            result.restored.append(job.job_id)
        except ColoError as error:
            result.failed[job.job_id] = str(error)
    return result


def dispatcher_down_s(settings: Settings) -> float | None:
    """For how long calls to this have found no dispatcher at work. None if there is one."""
    note = Path(settings.watcher.run_dir, "dispatcher-down")  # gone at a reboot, as its clock is
    with suppress(ColoError):
        Dispatcher(settings).call("ping", None, type(None))
        note.unlink(missing_ok=True)
        return None
    try:
        with suppress(FileNotFoundError, ValueError):
            return time.monotonic() - float(note.read_text())
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(str(time.monotonic()))
    except OSError as error:
        raise ColoError(f"cannot keep {note} ({error.strerror}); run this as root") from error
    return 0.0
