"""Whether a job's partition, -w, -x, -C and GPU request let it run on one node."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, islice

from slurm_colo.model import ColoError
from slurm_colo.slurm import hostlist
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Request

_MOST_COMBINATIONS = 70  # all that a node of eight GPUs has


@lru_cache(maxsize=1024)
def hosts(text: str) -> frozenset[str]:
    """A list that cannot be read names no node, rather than stop every other job."""
    try:
        return frozenset(hostlist.expand(text))
    except ColoError:
        return frozenset()


def allows(node: Node, job: Job, request: Request) -> bool:
    return (
        len(node.pool_gpus) >= request.gpus
        and not node.partitions.isdisjoint(job.partitions)
        and (not request.model or request.model in node.features)
        and (not request.nodes or node.name in hosts(request.nodes))
        and not (request.exclude and node.name in hosts(request.exclude))
        and meets(job.constraint, node.features)
    )


def alike_gpus(
    offers: Mapping[str, Sequence[int]], request: Request, groups: Sequence[Collection[str]] = ()
) -> tuple[str, list[int]] | None:
    """The job's nodes, with commas, and its GPU numbers. Slurm gives each node the same gres.

    `offers`: the GPUs to be had on each node. Earlier nodes and earlier numbers are preferred.
    `groups`: if there are any, one of them must have all the nodes.
    """
    count, places = request.node_count, {node: place for place, node in enumerate(offers)}
    members = [[node for node in offers if node in group] for group in groups] or [list(offers)]
    for numbers in dict.fromkeys(tuple(each) for each in offers.values()):
        for chosen in islice(combinations(numbers, request.gpus), _MOST_COMBINATIONS):
            picks = [
                list(islice((node for node in each if set(chosen) <= set(offers[node])), count))
                for each in members
            ]
            if full := [nodes for nodes in picks if len(nodes) == count]:
                return ",".join(min(full, key=lambda nodes: places[nodes[-1]])), list(chosen)
    return None


def meets(constraint: str, features: Collection[str]) -> bool:
    """As in Slurm, & and | bind equally, from the left. Node counts (*N) mean nothing here."""
    return _group(iter(re.findall(r"[&,|()\[\]]|[^&,|()\[\]]+", constraint)), features)


def _group(tokens: Iterator[str], features: Collection[str]) -> bool:
    result, either = True, False
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            either = token == "|"
        elif not token.startswith("*"):
            nested = token in ("(", "[")
            value = _group(tokens, features) if nested else token.partition("*")[0] in features
            result = (result or value) if either else (result and value)
    return result
