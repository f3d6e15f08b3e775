"""The pool as one tick sees it: its GPUs and tenants, and the CPUs and memory left on its nodes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from slurm_colo.config import Settings
from slurm_colo.dispatcher.reports import NodeState
from slurm_colo.placement import Action, Decision, Demand, Fleet
from slurm_colo.protocol import GpuStatus
from slurm_colo.slurm.constraint import meets
from slurm_colo.slurm.records import SHARDS_PER_GPU, Job, Node
from slurm_colo.slurm.request import Binding, Request

Hosts = Callable[[str], frozenset[str]]


@dataclass(frozen=True)
class Choice:
    decision: Decision
    demand: Demand | None = None
    gpu: GpuStatus | None = None


class Pool:
    def __init__(
        self,
        settings: Settings,
        nodes: Sequence[Node],
        states: Mapping[str, NodeState],
        hosts: Hosts,
    ) -> None:
        self._nodes, self._states, self._hosts = nodes, states, hosts
        self._cpus = {node.name: node.free_cpus for node in nodes}
        self._mem_mib = {node.name: node.free_mem_mib for node in nodes}
        self._gpus = [
            gpu
            for node in nodes
            if node.name in states
            for gpu in states[node.name].gpus
            if gpu.index in node.pool_gpus and gpu.usable
        ]
        self._slots = {(gpu.node, gpu.index): slot for slot, gpu in enumerate(self._gpus)}
        self._kept: set[int] = set()
        self._fleet = Fleet(
            [gpu.total_mib for gpu in self._gpus],
            settings.placement,
            shards=SHARDS_PER_GPU,
            min_run_s=settings.history.min_run_s,
        )
        self._held = [0] * len(self._gpus)
        for slot, gpu in enumerate(self._gpus):
            if any(job.slo and job.slo.state == "unattainable" for job in gpu.jobs):
                self._fleet.close_to_training(slot)

    def gpu(self, binding: Binding) -> GpuStatus | None:
        slot = self._slots.get((binding.node, binding.gpu))
        return None if slot is None else self._gpus[slot]

    def add(self, job: Job, binding: Binding, demand: Demand) -> None:
        """Count a bound job. Slurm 22.05 forgets shard usage when it restarts, so we keep count."""
        slot = self._slots[binding.node, binding.gpu]
        run = self._states[binding.node].runs.get(job.job_id)
        self._fleet.add(job.job_id, slot, demand, run=run, shards=binding.shards)
        self._held[slot] += binding.shards
        if job.pending:
            self._cpus[binding.node] -= job.cpus
            self._mem_mib[binding.node] -= job.mem_mib

    def choose(self, job: Job, request: Request, demand_on: Callable[[str], Demand]) -> Choice:
        """Prefer joining a GPU, then opening one. A job's demand differs by GPU model."""
        slots, obstacle = self._eligible(job, request)
        choices = []
        for model in sorted({self._gpus[slot].model for slot in slots}):
            demand = demand_on(model)
            of_model = [slot for slot in slots if self._gpus[slot].model == model]
            decision = self._fleet.decide(demand, of_model)
            gpu = None if decision.gpu is None else self._gpus[decision.gpu]
            choices.append(Choice(decision, demand, gpu))
        return min(
            choices,
            key=lambda choice: list(Action).index(choice.decision.action),
            default=Choice(Decision(Action.WAIT, obstacle)),
        )

    def keep_one_for(self, job: Job, request: Request) -> None:
        """Let nobody else join the emptiest GPU that the job could use, so that it drains."""
        if not self._kept and (slots := self._eligible(job, request)[0]):
            self._kept.add(min(slots, key=self._held.__getitem__))

    def _eligible(self, job: Job, request: Request) -> tuple[list[int], str]:
        """The GPUs on which the job could start now, and what is in the way if there is none."""
        allowed = [node for node in self._nodes if self._allows(job, request, node)]
        if not allowed:
            return (
                [],
                "no pool node matches its GPU model, -w, -x and -C; change them or drop --colo",
            )
        obstacles = {node.name: self._obstacle(job, node) for node in allowed}
        # Binding a job to a second shard type would add a GPU to it (Slurm 22.05).
        earlier = job.binding
        slots = [
            slot
            for slot, gpu in enumerate(self._gpus)
            if obstacles.get(gpu.node, "") is None
            and slot not in self._kept
            and (earlier is None or gpu.index == earlier.gpu)
        ]
        nodes_by_obstacle = defaultdict(list)
        for name, text in obstacles.items():
            nodes_by_obstacle[text or "no GPU free for it"].append(name)
        return slots, "; ".join(
            f"{', '.join(names) if len(names) < 4 else f'{len(names)} nodes'}: {text}"
            for text, names in nodes_by_obstacle.items()
        )

    def _allows(self, job: Job, request: Request, node: Node) -> bool:
        return (
            (not request.model or request.model in node.features)
            and (not request.nodes or node.name in self._hosts(request.nodes))
            and not (request.exclude and node.name in self._hosts(request.exclude))
            and meets(job.constraint, node.features)
        )

    def _obstacle(self, job: Job, node: Node) -> str | None:
        if not node.usable:
            return node.state
        if node.name not in self._states:
            return "no watcher reporting"
        if job.cpus > self._cpus[node.name]:
            return f"fewer than {job.cpus} CPUs free"
        if job.mem_mib > self._mem_mib[node.name]:
            return "too little host memory free"
        return None
