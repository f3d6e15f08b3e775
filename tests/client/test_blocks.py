import random
from itertools import accumulate

import pytest

from slurm_colo.client._blocks import plan


@pytest.mark.parametrize("seed", range(50))
def test_every_element_is_sent_once_and_no_block_delays_a_more_urgent_gradient(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 5000) for _ in range(rng.randint(1, 30))]
    ready_s = list(accumulate(rng.choice((0.0001, 0.01, 0.05)) for _ in sizes))[::-1]
    rate = rng.choice((1e4, 1e5, 1e7))
    blocks = plan(sizes, ready_s, rate)
    edges = sorted(blocks)
    assert [start for start, _ in edges] == [0, *(end for _, end in edges[:-1])]
    assert edges[-1][1] == sum(sizes)

    ends, free_s = list(accumulate(sizes)), 0
    for start, end in blocks:
        made_s = next(at_s for at_s, last in zip(ready_s, ends, strict=True) if last > start)
        if start == 0:
            # A burst is sent once it is whole, which is up to 4 ms after its first gradient.
            assert free_s <= made_s + 0.004
        free_s = max(free_s, made_s) + (end - start) / rate


def test_what_does_not_fit_between_two_bursts_goes_last():
    assert plan([10, 100, 100], [2, 1, 0], 50)[:3] == [(110, 160), (10, 60), (0, 1)]
