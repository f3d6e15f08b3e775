"""Picks the GPUs of a job of several nodes. Slurm gives it the same GPU numbers on each."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.group import Links

_MOST_COMBINATIONS = 70  # all that a node of eight GPUs has

Switches = Sequence[tuple[int, Mask]]  # each one's level, and the nodes below it


class Span(NamedTuple):
    nodes: int
    index_of: Ints  # each GPU's number on its node
    switches: Switches = ()  # if there are any, the job must lie below one


def pick_span(
    cost: Floats, scarce: Mask, count: int, node_of: Ints, links: Links, span: Span
) -> list[int]:
    """Below the lowest switch, the best-linked GPUs, then the cheapest; or none.

    A job takes one `scarce` GPU at most.
    """
    if np.count_nonzero(np.isfinite(cost)) < count * span.nodes:
        return []
    size = max([node_of.max() + 1, *(len(below) for _, below in span.switches[:1])])
    grid = np.full((size, span.index_of.max() + 1), -1)
    grid[node_of, span.index_of] = np.arange(cost.size)
    costs, rationed = np.append(cost, np.inf)[grid], np.append(scarce, False)[grid]
    switches = span.switches or [(0, np.ones(size, bool))]
    found = []
    for numbers in _number_sets(costs, count):
        each, taken = costs[:, numbers].sum(axis=1), rationed[:, numbers].sum(axis=1)
        order = each.argsort(kind="stable")
        order = order[np.isfinite(each[order]) & (taken[order] <= 1)]
        for level, below in switches if order.size >= span.nodes else ():
            nodes = order[below[order]]
            nodes = nodes[(taken[nodes] == 0) | (taken[nodes].cumsum() == 1)][: span.nodes]
            if nodes.size == span.nodes:
                first = set(grid[nodes[0], numbers].tolist())
                pairs = sum(len(first.intersection(links(gpu))) for gpu in first)
                gpus = sorted(grid[np.ix_(nodes, numbers)].ravel().tolist())
                found.append((level, -pairs, float(each[nodes].sum()), gpus))
    return min(found)[-1] if found else []


def _number_sets(costs: Floats, count: int) -> Iterable[list[int]]:
    width = costs.shape[1]
    if math.comb(width, count) <= _MOST_COMBINATIONS:
        return map(list, combinations(range(width), count))
    cheapest = np.sort(costs.argsort(axis=1, kind="stable")[:, :count], axis=1)
    sets: list[list[int]] = np.unique(cheapest, axis=0)[:_MOST_COMBINATIONS].tolist()
    return sets
