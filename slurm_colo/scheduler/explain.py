"""A placement, as its user reads it."""

from collections.abc import Sequence

from slurm_colo.model import format_size
from slurm_colo.scheduler.choice import Choice
from slurm_colo.slurm import hostlist
from slurm_colo.slurm.records import ANY_NODE
from slurm_colo.slurm.request import Request

_NAMED = 16  # of its neighbours; the line goes into AdminComment


def describe(choice: Choice, request: Request, *, name_others: bool) -> str:
    """What follows "job 12". Of several GPUs, it explains the one with the most neighbours."""
    decision = max(choice.decisions, key=lambda decision: len(decision.neighbours))
    place = f"{_short(choice.nodes)} {_listed('GPU', [str(number) for number in choice.numbers])}"
    size = format_size(decision.memory_mib) + (" each" if len(choice.gpus) > 1 else "")
    terms = f"{size}, {request.options.threads_pct or 100}% of threads"
    neighbours = list(dict.fromkeys(job for each in choice.decisions for job in each.neighbours))
    if neighbours:
        others = _listed("job", neighbours[:_NAMED]) if name_others else "other work"
        correlation = "n/a" if decision.correlation is None else f"{decision.correlation:.2f}"
        text = f"shares {place} with {others} (correlation {correlation}, {terms})"
    else:
        text = f"takes the empty {place} ({terms})"
    borrows = None
    if limit_mib := choice.limit_mib:
        fate = "swapped out" if any(each.swaps for each in choice.decisions) else "requeued"
        borrows = f"it borrows up to {format_size(limit_mib)}, and is {fate} if it must give way"
    note = None if choice.demand.note == decision.reason else choice.demand.note
    return f"{text}: {'; '.join(filter(None, (decision.reason, borrows, note)))}"


def describe_whole(node: str, numbers: Sequence[int], why: str) -> str:
    gpus = _listed("GPU", [str(number) for number in numbers])
    place = "wherever Slurm puts it" if node == ANY_NODE else f"on {_short(node)} {gpus}"
    return f"runs unshared {place}: {why}"


def _short(nodes: str) -> str:
    return hostlist.compress(nodes.split(","))


def _listed(noun: str, names: list[str]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names)}"
