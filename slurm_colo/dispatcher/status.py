"""What the dispatcher tells people: the wrapper's line, and the cluster for colo-status."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from msgspec.structs import replace

from slurm_colo.dispatcher import exporter
from slurm_colo.dispatcher.reasons import discreet
from slurm_colo.rpc.messages import GpuStatus, JobStatus, Status, Waiting
from slurm_colo.scheduler.actions import Action, Bind, Park, Recall, Release, Wait, WaitCause
from slurm_colo.scheduler.forecast import forecast
from slurm_colo.scheduler.snapshot import Failure, NodeState, PoolJob, Snapshot
from slurm_colo.slurm.records import Node

Visible = Callable[[int], bool]  # whether the caller may see the jobs of this uid


@dataclass(frozen=True)
class Outcome:
    """Of the last tick."""

    jobs: Sequence[PoolJob] = ()
    nodes: Sequence[Node] = ()
    waiting: Mapping[str, str] = field(default_factory=dict)  # by job id, why
    bound: Mapping[str, str] = field(default_factory=dict)  # by job id, what it got and why
    reserved_mib: Mapping[str, int] = field(default_factory=dict)  # by job id, in the ledger
    recalls: Sequence[Recall] = ()
    causes: Mapping[str, WaitCause] = field(default_factory=dict)  # by job id, in the queue's order
    snapshot: Snapshot | None = None

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        actions: Sequence[Action],
        failures: Iterable[Failure],
        reserved_mib: Mapping[str, int],
    ) -> Self:
        waiting, bound = {}, {}
        for action in actions:
            if isinstance(action, Wait):
                waiting[action.job.job_id] = action.text
            elif isinstance(action, Park):
                waiting[action.job.job_id] = action.reason
            elif isinstance(action, Bind):
                bound[action.job.job_id] = action.binding.why
            elif isinstance(action, Release):
                bound[action.job.job_id] = f"is left to Slurm, on whole GPUs: {action.why}"
        waiting |= {f.action.job.job_id: f.error for f in failures if isinstance(f.action, Bind)}
        recalls = [action for action in actions if isinstance(action, Recall)]
        causes = {each.job.job_id: each.cause for each in actions if isinstance(each, Wait)}
        return cls(
            snapshot.jobs, snapshot.nodes, waiting, bound, reserved_mib, recalls, causes, snapshot
        )

    @cached_property
    def _forecast(self) -> Mapping[str, tuple[int, int | None]]:
        by_id = {each.job.job_id: each for each in self.jobs}
        queue = (by_id[key] for key, cause in self.causes.items() if cause is WaitCause.NO_ROOM)
        return forecast(self.snapshot, queue) if self.snapshot else {}

    def _reason(self, job_id: str, private: Collection[str]) -> str:
        return discreet(self.causes.get(job_id), self.waiting.get(job_id, ""), private)

    def line(self, array_id: int, visible: Visible, private: Collection[str] = ()) -> str:
        """For the wrapper. It is empty unless the job is visible, and shares."""
        tasks = [e for e in self.jobs if e.job.array_id == array_id and visible(e.job.uid)]
        waits = [each.job.job_id for each in tasks if each.job.job_id in self.waiting]
        placed = [each for each in tasks if each.job.job_id not in self.waiting]
        if not tasks:
            return ""
        if waits:
            example = f"job {waits[0]} waits: {self._reason(waits[0], private)}"
        else:
            example = f"job {placed[-1].job.job_id} {self._placement(placed[-1])}"
        if len(tasks) == 1:
            return example
        return f"array {array_id}: {len(placed)} of {len(tasks)} tasks placed; {example}"

    def status(
        self,
        states: Mapping[str, NodeState],
        faults: Iterable[str],
        visible: Visible,
        private: Collection[str] = (),
    ) -> Status:
        """`private`: what PrivateData hides from the caller."""
        pool = {node.name for node in self.nodes}
        gpus = [
            self._gpu(gpu, name in pool, visible)
            for name, state in sorted(states.items())
            for gpu in state.gpus
        ]
        started = {job.job_id for gpu in gpus for job in gpu.jobs}
        waiting = [
            Waiting(
                job.job_id,
                job.uid,
                job.user,
                job.name,
                self._reason(job.job_id, private) or f"starting; it {self._placement(each)}",
                job.submit_s,
                *self._forecast.get(job.job_id, ()),
            )
            for each in self.jobs
            if (job := each.job).pending and job.job_id not in started and visible(job.uid)
        ]
        problems = list(faults)
        if "nodes" in private:  # squeue would still tell where the caller's jobs run
            gpus = [replace(gpu, problem=None) for gpu in gpus if gpu.jobs]
            return Status(gpus, waiting, problems, exporter.totals(gpus, len(waiting)))
        for node in self.nodes:
            if node.name not in states:
                problems += [f"{node.name} has no watcher reporting"] * (not node.asleep)
            elif lost := node.pool_gpus - {gpu.index for gpu in states[node.name].gpus}:
                problems.append(f"{node.name}: NVML does not list GPU {min(lost)}")
        problems += [f"{name}: {text}" for name in states for text in states[name].problems]
        pool_gpus = [gpu for name in pool & states.keys() for gpu in states[name].gpus]
        return Status(gpus, waiting, problems, exporter.totals(pool_gpus, len(self.waiting)))

    def _gpu(self, gpu: GpuStatus, pool: bool, visible: Visible) -> GpuStatus:
        jobs = [self._shrunk(job) for job in gpu.jobs]
        return replace(
            gpu,
            pool=pool,
            reserved_mib=sum(job.reserved_mib or 0 for job in jobs if not job.borrowed_mib),
            lent_mib=sum(job.reserved_mib or 0 for job in jobs if job.borrowed_mib),
            jobs=[job for job in jobs if visible(job.uid)],
        )

    def _shrunk(self, job: JobStatus) -> JobStatus:
        """The ledger lags a sample behind a job that grows, and would call that an excess."""
        if not job.reserved_mib or job.job_id not in self.reserved_mib:
            return job
        now_mib = max(self.reserved_mib[job.job_id], job.memory_mib or 0)
        return replace(job, reserved_mib=min(job.reserved_mib, now_mib))

    def _placement(self, each: PoolJob) -> str:
        before = each.binding.why if each.binding else "has whole GPUs"
        return self.bound.get(each.job.job_id, before)
