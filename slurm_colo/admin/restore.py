"""Giving parked jobs whole GPUs, with no help from the dispatcher or the watchers."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.slurm import hostlist
from slurm_colo.slurm.accounting import Holder, Limit, rules_of
from slurm_colo.slurm.cluster import Cluster, bills
from slurm_colo.slurm.constraint import alike_gpus, allows
from slurm_colo.slurm.lost_shards import forgotten_before_s
from slurm_colo.slurm.policy import Qos
from slurm_colo.slurm.records import ANY_NODE, Gpu, Job, Node
from slurm_colo.slurm.request import Request, read_request
from slurm_colo.slurm.tickets import is_ticket
from slurm_colo.slurm.topology import Switch

_FOLLOW_S = 3
_SLURM_AWAY_S = 120  # after which the timer must take over


@dataclass
class Restoration:
    restored: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)  # that need a later call
    failed: dict[str, str] = field(default_factory=dict)  # by job id, the reason


class _Vacancies:
    """Where jobs can start at once, for a Slurm that forgets shards when it restarts.

    A job that waited in its queue over a restart would be started on a GPU that is in use.
    """

    def __init__(
        self, cluster: Cluster, nodes: list[Node], switches: list[Switch], sent: list[Job]
    ) -> None:
        self._nodes = {node.name: node for node in nodes if node.usable or node.asleep}
        self._groups = [each.nodes for each in switches]
        self._taken: set[Gpu] = set()
        for job in sent:
            if job.holds_nodes and not job.pinned_gpus:
                with suppress(ColoError):  # it has just ended
                    self._taken.update(cluster.allocation(job)[1])
            else:  # squeue does not tell where a job that is about to start was sent
                names = hostlist.expand(job.node) if job.holds_nodes else self._nodes
                self._taken.update(itertools.product(names, job.pinned_gpus))

    def take(self, job: Job, request: Request) -> tuple[list[int], str] | None:
        """Its GPUs and their nodes, if nothing else keeps it waiting."""
        if job.held or job.dependency or request.begin > time.time():
            return None
        offers = {
            name: [n for n in sorted(job.pinned_gpus or node.pool_gpus) if self._vacant(name, n)]
            for name, node in self._nodes.items()
            if allows(node, job, request)
            and node.free_cpus >= job.cpus
            and node.free_mem_mib >= job.mem_mib
        }
        offers = {name: gpus for name, gpus in offers.items() if len(gpus) >= request.gpus}
        if not (found := alike_gpus(offers, request, self._groups * (request.node_count > 1))):
            return None
        names, gpus = found
        self._taken.update(itertools.product(names.split(","), gpus))
        return gpus, names

    def _vacant(self, node: str, number: int) -> bool:
        return (node, number) not in self._taken


class _Allowance:
    """The site's limits on GPUs, against which Slurm does not count a restored job's shards."""

    def __init__(self, cluster: Cluster, config: Mapping[str, str], sent: list[Job]) -> None:
        qoses: list[Qos] = []
        if enforced := "limits" in config.get("accountingstorageenforce", "").lower():
            with suppress(ColoError):  # slurmdbd is away
                qoses = cluster.qoses()
        rules = rules_of(config, cluster.partitions(), qoses) if enforced else None
        self._books = rules and cluster.books(rules)
        self._held: dict[Limit, set[object]] = defaultdict(set)
        for job in sent if self._books else ():
            with suppress(ColoError):
                if job.binding and job.binding.node != ANY_NODE:
                    for limit in self._limits(job):
                        self._held[limit].update(job.binding.places)
                elif request := read_request(job.comment):
                    self.count(job, request.all_gpus)

    def has_room(self, job: Job, request: Request) -> bool:
        """A job that cannot start yet must not take the place of one that it waits for."""
        limits = self._limits(job)
        if limits and (job.held or job.dependency or request.begin > time.time()):
            return False
        return all(e.whole + len(self._held[e]) + request.all_gpus <= e.most for e in limits)

    def count(self, job: Job, gpus: int) -> None:
        for limit in self._limits(job):
            self._held[limit].update((job.job_id, number) for number in range(gpus))

    def _limits(self, job: Job) -> list[Limit]:
        limits = self._books.limits(Holder.of(job)) if self._books else []
        return [limit for limit in limits if limit.counts_gpus]


def restore(settings: Settings) -> Restoration:
    cluster, partition, result = Cluster(), settings.slurm.partition, Restoration()
    if not partition:
        return result
    jobs, nodes, now_s = cluster.jobs(), cluster.nodes(), time.time()
    turns = itertools.cycle(sorted({gpu for node in nodes for gpu in node.pool_gpus}))
    wanted = [job for job in jobs if job.parked(now_s) or job.misdirected]
    config, vacancies = cluster.config(), None
    if forgotten_before_s(config):
        sent = [job for job in jobs if not job.parked(now_s)]
        for job in [job for job in sent if job.misdirected or job.lingers(now_s)]:
            with suppress(ColoError):  # it has just started
                cluster.park(job)
                sent.remove(job)
        # Those wait for the next call, so that other jobs can try their GPUs.
        result.waiting += [job.job_id for job in jobs if job.pending and not job.parked(now_s)]
        wanted = [job for job in wanted if job.parked(now_s)]
        vacancies = _Vacancies(cluster, nodes, cluster.switches(config), sent)
    with suppress(ColoError):  # they end by themselves too
        cluster.cancel([job for job in jobs if is_ticket(job)])
    allowance = _Allowance(cluster, config, [job for job in jobs if not job.parked(now_s)])
    for job in sorted(wanted, key=lambda job: (-job.priority, job.raw_id)):
        try:
            request = read_request(job.comment)
            if request is None:
                raise ColoError("its --colo request is gone from AdminComment")
            cluster.demote(job)
            if not allowance.has_room(job, request):
                result.waiting.append(job.job_id)
                continue
            if not vacancies:  # Slurm picks, but a request that names no GPU cannot span several
                spanning = itertools.islice(turns, request.gpus if request.gpus > 1 else 0)
                cluster.restore(
                    job, request, job.pinned_gpus or set(spanning), billed=bills(config)
                )
            elif place := vacancies.take(job, request):
                cluster.restore(job, request, *place, billed=bills(config))
            else:
                result.waiting.append(job.job_id)
                continue
            allowance.count(job, request.all_gpus)
            result.restored.append(job.job_id)
        except ColoError as error:
            result.failed[job.job_id] = str(error)
    return result


def follow(settings: Settings) -> None:
    """Restores the jobs that had to stay parked, until none is left or the dispatcher is back."""
    heard_s = time.monotonic()
    while time.monotonic() < heard_s + _SLURM_AWAY_S:
        time.sleep(_FOLLOW_S)
        if _dispatcher_works(settings):
            return
        with suppress(ColoError):
            result, heard_s = restore(settings), time.monotonic()
            if not result.waiting and not result.restored:
                return


def _dispatcher_works(settings: Settings) -> bool:
    with suppress(ColoError):
        Dispatcher(settings).call("ping", None, type(None))
        return True
    return False


def dispatcher_down_s(settings: Settings) -> float | None:
    """For how long calls to this have found no dispatcher at work. None if there is one."""
    note = Path(settings.watcher.run_dir, "dispatcher-down")  # gone at a reboot, as its clock is
    if _dispatcher_works(settings):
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
