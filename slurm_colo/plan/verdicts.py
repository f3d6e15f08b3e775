"""What the guard and the hardware have decided for a replay's jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from slurm_colo.guard import Action, Cancel, Evict, Hold, JobView, Phase, Starved


@dataclass(slots=True)
class Verdicts:
    """Of one step, by job."""

    duties: dict[int, float] = field(default_factory=dict)  # the share of it in which it may run
    evicted: dict[int, Evict] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)
    ran_out: set[int] = field(default_factory=set)  # it never got its last allocation
    room_mib: dict[int, int | None] = field(default_factory=dict)  # too little; None: its peak

    def take(self, actions: Sequence[Action]) -> None:
        for action in actions:
            job = action.job_id
            if isinstance(action, Hold):
                self.duties[job] = min(action.duty, self.duties.get(job, 1))
            elif isinstance(action, Evict):
                self.evicted.setdefault(job, action)
            elif isinstance(action, Cancel):
                self.failed.add(job)
                self.room_mib[job] = None
            elif isinstance(action, Starved):
                self.room_mib[job] = action.room_mib

    def leaves(self, job: int) -> bool:
        return job in self.evicted or job in self.failed or job in self.ran_out

    def mark(self, job: JobView) -> JobView:
        return job._replace(phase=Phase.LEAVING) if self.leaves(job.job_id) else job
