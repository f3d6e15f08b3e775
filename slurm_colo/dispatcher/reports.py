"""The latest word from each node's watcher."""

import time
from dataclasses import dataclass

from slurm_colo.model import Run
from slurm_colo.rpc.messages import GpuStatus, NodeReport

_RECENT_REPORTS = 20


@dataclass(frozen=True)
class NodeState:
    gpus: list[GpuStatus]
    runs: dict[str, Run]  # so far, by job id
    problems: list[str]
    heard_s: float


class Reports:
    """Updated by the event loop while a tick reads it in a thread, so each state is immutable."""

    def __init__(self, report_s: float) -> None:
        self._silent_after_s = 3 * report_s + 5
        self._nodes: dict[str, NodeState] = {}

    def take(self, report: NodeReport) -> bool:
        """True if the node is new, or its jobs have changed: one has left, or a ticket has won."""
        before = self._nodes.get(report.node)
        recent = {gpu.uuid: gpu.recent_util_pct for gpu in before.gpus} if before else {}
        for gpu in report.gpus:
            gpu.recent_util_pct = [*recent.get(gpu.uuid, ()), gpu.util_pct][-_RECENT_REPORTS:]
        present = {job.job_id for gpu in report.gpus for job in gpu.jobs}
        runs = (before.runs if before else {}) | {str(run.job_id): run for run in report.running}
        runs = {job_id: run for job_id, run in runs.items() if job_id in present}
        self._nodes[report.node] = NodeState(report.gpus, runs, report.problems, time.monotonic())
        return before is None or present != {job.job_id for gpu in before.gpus for job in gpu.jobs}

    def heard(self) -> dict[str, NodeState]:
        since_s = time.monotonic() - self._silent_after_s
        return {name: node for name, node in self._nodes.copy().items() if node.heard_s > since_s}
