"""On mixed nodes, which GPUs a --colo job may take without passing an ordinary job. No I/O."""

import math
from collections.abc import Collection, Iterator, Sequence

from slurm_colo.slurm.ordinary_jobs import Rivals, rank
from slurm_colo.slurm.records import Gpu, Job, Node
from slurm_colo.slurm.request import Binding

# A turn outlasts the time limit of the job that won it by this share, and by no more than this
# long. Otherwise a sweep's jobs, with equal limits and submitted moments apart, could not share.
_GRACE, _LONGEST_GRACE_S = 0.05, 300


def _end_s(job: Job, start_s: float) -> float:
    return start_s + 60 * (job.time_limit_min or math.inf)


class Turns:
    """As of one tick. `now_s` stands still, so jobs with equal time limits may start together."""

    def __init__(self, nodes: Sequence[Node], rivals: Rivals, now_s: float) -> None:
        self._nodes, self._rivals, self._now_s = nodes, rivals, now_s
        self._cpus = {node.name: node.free_cpus for node in nodes}
        self._mem_mib = {node.name: node.free_mem_mib for node in nodes}
        self._shared_until_s: dict[Gpu, float] = {}
        self._claimed: set[str] = set()

    def seat(self, job: Job, binding: Binding, *, just_bound: bool) -> None:
        if job.state == "COMPLETING" or binding.node not in self._cpus:
            return
        end_s = _end_s(job, self._now_s if just_bound else binding.bound_s)
        if not binding.guest:  # or each guest would make room for a later one
            end_s += min(_GRACE * 60 * (job.time_limit_min or 0), _LONGEST_GRACE_S)
        if end_s == math.inf and not just_bound:  # or jobs could join out of turn for ever
            end_s = -math.inf
        for gpu in ((binding.node, number) for number in binding.gpus):
            self._shared_until_s[gpu] = max(end_s, self._shared_until_s.get(gpu, end_s))
        if job.pending:
            self._cpus[binding.node] -= job.cpus
            self._mem_mib[binding.node] -= job.mem_mib

    def claim(self, nodes: Collection[str]) -> None:
        """A job waits for these nodes by ticket, so later ones must leave it the empty GPUs."""
        self._claimed.update(nodes)

    def leads(self, job: Job, node: str) -> bool:
        rival = self._rivals.first.get(node)
        return rival is None or rank(job) > rank(rival)

    def open_to(self, job: Job) -> Iterator[Gpu]:
        for node in self._nodes:
            name, leads = node.name, self.leads(job, node.name)
            may_open = leads and name not in self._claimed
            for number in node.pool_gpus:
                until_s = self._shared_until_s.get((name, number))
                if until_s is not None:
                    if leads or self._fits_the_turn(job, name, until_s):
                        yield name, number
                elif may_open and number not in self._rivals.holding.get(name, node.pool_gpus):
                    yield name, number

    def _fits_the_turn(self, job: Job, node: str, shared_until_s: float) -> bool:
        """It must end within the GPU's turn, and leave the first in line its room."""
        rival, end_s = self._rivals.first[node], _end_s(job, self._now_s)
        return (
            end_s <= shared_until_s
            and job.cpus + rival.cpus <= self._cpus[node]
            and job.mem_mib + rival.mem_mib <= self._mem_mib[node]
        )
