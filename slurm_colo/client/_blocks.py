"""The order in which to send gradients, after Prophet (icloud-ecnu/Prophet on GitHub).

Gradients lie end to end in the order in which the next forward pass needs them, so a lower offset
is more urgent, and a block is a range of offsets. The backward pass makes them in about the
opposite order, in bursts.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import accumulate

_SHORTEST_S = 0.004  # of a block; shorter ones would be mostly latency
_LONGEST_S = 0.02  # once all are ready: a layer need not wait for much that lies behind it


def plan(sizes: Sequence[int], ready_s: Sequence[float], rate: float) -> list[tuple[int, int]]:
    """Each block's start and end, in the order to send. `rate` is in elements a second.

    Between two bursts goes as much as the link can carry until the second, the most urgent first.
    So no block delays one that is more urgent. The rest goes when the last gradient is ready.
    """
    ends = list(accumulate(sizes))
    coming = sorted(range(len(sizes)), key=ready_s.__getitem__)
    waiting: list[tuple[int, int]] = []
    blocks: list[tuple[int, int]] = []
    burst_s = ready_s[coming[0]]
    for index, following in zip(coming, [*coming[1:], None]):
        heapq.heappush(waiting, (ends[index] - sizes[index], ends[index]))
        if following is not None and ready_s[following] - burst_s >= _SHORTEST_S:
            blocks += _take(waiting, int(rate * (ready_s[following] - burst_s)))
            burst_s = ready_s[following]
    while waiting:
        blocks += _take(waiting, max(int(rate * _LONGEST_S), 1))
    return blocks


def _take(waiting: list[tuple[int, int]], budget: int) -> list[tuple[int, int]]:
    """Ranges that lie side by side become one block."""
    taken: list[tuple[int, int]] = []
    while waiting and budget:
        start, end = heapq.heappop(waiting)
        if end - start > budget:
            heapq.heappush(waiting, (start + budget, end))
            end = start + budget
        budget -= end - start
        taken.append((taken.pop()[0] if taken and taken[-1][1] == start else start, end))
    return taken
