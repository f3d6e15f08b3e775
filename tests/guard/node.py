"""One GPU of 80 GiB under a guard, with a clock that a test moves."""

from slurm_colo.guard import Cancel, Evict, GpuView, Guard, JobView, NodeSnapshot

GIB = 1024


def job(number, used=0, reserved=0, **more):
    """A higher number is a younger job. Sizes are in GiB."""
    return JobView(number, number, memory_mib=used * GIB, reserved_mib=reserved * GIB, **more)


def gpu(*jobs, util_pct=0, uuid="GPU"):
    return GpuView(uuid, 80 * GIB, util_pct, jobs)


class Node:
    def __init__(self):
        self.guard, self.now_s = Guard(patience_s=120), 0

    def step(self, *jobs, util_pct=0):
        self.now_s += 1
        return self.guard.step(NodeSnapshot(self.now_s, [gpu(*jobs, util_pct=util_pct)]))


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def leaving(actions):
    """Such as {2: Evict}."""
    return {action.job_id: type(action) for action in only(Evict | Cancel, actions)}
