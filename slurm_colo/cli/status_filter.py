"""What colo-status's -u, -j and -w select, in Slurm's notation."""

import itertools
import pwd
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click
from msgspec.structs import replace

from slurm_colo.protocol import JobStatus, Status, Waiting

_MOST_NAMES = 100_000
_SPAN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_ITEM = rf"(?:[^\s,\[\]]|\[{_SPAN}(?:,{_SPAN})*\])+"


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
    """An array's id stands for each of its tasks."""
    return {job_id, job_id.partition("_")[0]}


def uids(text: str) -> frozenset[int]:
    def uid(user: str) -> int:
        try:
            return pwd.getpwnam(user).pw_uid
        except (KeyError, ValueError):
            if re.fullmatch("[0-9]{1,10}", user):
                return int(user)
            raise click.BadParameter(f"there is no user {user!r}; give names or uids") from None

    return frozenset(map(uid, text.split(",")))


def job_ids(text: str) -> frozenset[str]:
    found = _expand(text)
    if not found or not all(re.fullmatch("[0-9]+(_[0-9]+)?", job_id) for job_id in found):
        raise click.BadParameter(f"{text!r} is not a list of jobs; write 12,15_3 or 15_[0-7]")
    return found


def node_names(text: str) -> frozenset[str]:
    if found := _expand(text):
        return found
    raise click.BadParameter(f"{text!r} is not a list of nodes; write n1,n2 or n[01-04]")


def spans(numbers: Iterable[int]) -> str:
    """Such as 0-3,7."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def _expand(text: str) -> frozenset[str]:
    """A host list's names, or none if it is malformed. Asking scontrol would double our time."""
    if not re.fullmatch(rf"{_ITEM}(?:,{_ITEM})*", text):
        return frozenset()
    names = (name for item in re.findall(_ITEM, text) for name in _names(item))
    found = list(itertools.islice(names, _MOST_NAMES + 1))
    if len(found) > _MOST_NAMES:
        raise click.BadParameter(f"{text!r} has over {_MOST_NAMES} members; give fewer")
    return frozenset(found)


def _names(item: str) -> Iterator[str]:
    head, bracket, rest = item.partition("[")
    if not bracket:
        yield item
        return
    inside, _, tail = rest.partition("]")
    for span in inside.split(","):
        first, _, last = span.partition("-")
        if int(last or first) < int(first):
            raise click.BadParameter(f"the range {span} runs backwards; write {last}-{first}")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{head}{number:0{len(first)}}{end}" for end in _names(tail))
