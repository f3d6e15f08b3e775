"""What colo-status's -u, -j and -w select, in Slurm's notation."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_colo.cli.common import parameter, user_id
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import JobStatus, Status, Waiting
from slurm_colo.slurm.hostlist import NODE_LIST, expand
from slurm_colo.slurm.job_id import JobId

_JOB_LIST = "a list of jobs; write 12,15_3 or 15_[0-7]"


@dataclass(frozen=True)
class Filter:
    """None selects everything."""

    uids: frozenset[int] | None = None
    jobs: frozenset[str] | None = None
    nodes: frozenset[str] | None = None

    def apply(self, status: Status) -> Status:
        """As in squeue, a waiting job is on no node. The totals stay those of the whole pool."""
        gpus = [
            replace(gpu, jobs=[job for job in gpu.jobs if self._selects(job)])
            for gpu in status.gpus
            if not self.nodes or gpu.node in self.nodes
        ]
        return replace(
            status,
            gpus=[gpu for gpu in gpus if gpu.jobs or not (self.uids or self.jobs)],
            waiting=[job for job in status.waiting if self._selects(job) and not self.nodes],
        )

    def _selects(self, job: JobStatus | Waiting) -> bool:
        return (not self.uids or job.uid in self.uids) and (
            not self.jobs or not self.jobs.isdisjoint(aliases(job.job_id))
        )


def aliases(job_id: str) -> set[str]:
    """An array's id stands for each of its tasks, and a heterogeneous job's for its parts."""
    return {job_id, str(known.number)} if (known := JobId.read(job_id)) else {job_id}


def uids(text: str) -> frozenset[int]:
    return frozenset(map(user_id, text.split(",")))


@parameter
def job_ids(text: str) -> frozenset[str]:
    found = _members(text, _JOB_LIST)
    if not all(map(JobId.read, found)):
        raise ColoError(f"{text!r} is not {_JOB_LIST}")
    return found


@parameter
def node_names(text: str) -> frozenset[str]:
    return _members(text, NODE_LIST)


def _members(text: str, form: str) -> frozenset[str]:
    """Stricter than slurm.conf: here a gap is more likely a variable that was not set."""
    if not re.fullmatch(r"[^\s,]+(,[^\s,]+)*", text):
        raise ColoError(f"{text!r} is not {form}")
    return frozenset(expand(text, form))


def spans(numbers: Iterable[int]) -> str:
    """Such as 0-3,7."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)
