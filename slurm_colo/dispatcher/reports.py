"""The latest word from each node's watcher."""

import time

from slurm_colo.rpc.messages import PROTOCOL, NodeReport
from slurm_colo.scheduler.snapshot import NodeState

_RECENT_REPORTS = 20


class Reports:
    """Updated by the event loop while a tick reads it in a thread, so each state is immutable."""

    def __init__(self, report_s: float) -> None:
        self._silent_after_s = 3 * report_s + 5
        self._nodes: dict[str, tuple[NodeState, float]] = {}  # and when it was heard

    def take(self, report: NodeReport) -> bool:
        """True if the node is new, or its jobs have changed: one has left, or a ticket has won."""
        if report.protocol != PROTOCOL:
            _leave_out(report)
        before, _ = self._nodes.get(report.node, (None, 0))
        recent = {gpu.uuid: gpu.recent_util_pct for gpu in before.gpus} if before else {}
        for gpu in report.gpus:
            gpu.recent_util_pct = [*recent.get(gpu.uuid, ()), gpu.util_pct][-_RECENT_REPORTS:]
        present = {job.job_id for gpu in report.gpus for job in gpu.jobs}
        runs = {**(before.runs if before else {}), **{str(r.job_id): r for r in report.running}}
        runs = {job_id: run for job_id, run in runs.items() if job_id in present}
        self._nodes[report.node] = NodeState(report.gpus, runs, report.problems), time.monotonic()
        return before is None or present != {job.job_id for gpu in before.gpus for job in gpu.jobs}

    def heard(self) -> dict[str, NodeState]:
        since_s, nodes = time.monotonic() - self._silent_after_s, self._nodes.copy()
        return {name: state for name, (state, heard_s) in nodes.items() if heard_s > since_s}


def _leave_out(report: NodeReport) -> None:
    """Its jobs go on, and new ones get GPUs of their own there."""
    host = "the controller" if report.protocol > PROTOCOL else report.node
    report.problems.append(
        "its watcher is of another release than the dispatcher, so its GPUs are not shared; "
        f"upgrade slurm-colo on {host}, and restart the service there"
    )
    for gpu in report.gpus:
        gpu.limits = False
