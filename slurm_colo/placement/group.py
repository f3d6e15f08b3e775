"""Picks several GPUs of one node, for a job with a rank on each."""

from collections.abc import Callable, Collection

import numpy as np

from slurm_colo.placement.arrays import Floats, Ints, Mask

Links = Callable[[int], Collection[int]]

_NODES_WEIGHED = 8  # links are looked at on only the cheapest nodes, to stay quick
_GPUS_WEIGHED = 16  # and among the cheapest GPUs of each


def pick_group(cost: Floats, scarce: Mask, count: int, node_of: Ints, links: Links) -> list[int]:
    """The best-linked GPUs, then the cheapest, or none. A group takes one `scarce` GPU at most."""
    gpus = np.isfinite(cost).nonzero()[0]
    if gpus.size < count:
        return []
    gpus = gpus[np.lexsort((cost[gpus], node_of[gpus]))]
    if (rationed := gpus[scarce[gpus]]).size > 1:
        gpus = gpus[~np.isin(gpus, rationed[1:][np.diff(node_of[rationed]) == 0])]
    sizes = np.bincount(node_of[gpus])
    if not (roomy := (sizes >= count).nonzero()[0]).size:
        return []
    starts, sizes = (sizes.cumsum() - sizes)[roomy], sizes[roomy]
    cheapest = cost[gpus[starts[:, None] + np.arange(count)]].sum(axis=1)

    groups = []
    for node in cheapest.argsort(kind="stable")[:_NODES_WEIGHED]:
        offered = gpus[starts[node] :][: min(sizes[node], max(count, _GPUS_WEIGHED))].tolist()
        linked = {gpu: set(links(gpu)) for gpu in offered}
        for seed in offered if any(linked.values()) else [None]:
            group = set(offered[:count]) if seed is None else _grow(seed, linked, count)
            pairs = sum(len(linked[gpu] & group) for gpu in group)
            groups.append((-pairs, float(cost[list(group)].sum()), sorted(group)))
    return min(groups)[2]


def _grow(seed: int, linked: dict[int, set[int]], count: int) -> set[int]:
    """`linked` is in order of cost, so that the cheapest wins a tie."""
    group = {seed}
    while len(group) < count:
        others = (gpu for gpu in linked if gpu not in group)
        group.add(max(others, key=lambda gpu: len(linked[gpu] & group)))
    return group
