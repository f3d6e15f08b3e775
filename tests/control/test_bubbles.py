import random

import pytest

from slurm_colo.control.bubbles import Bubbles


@pytest.mark.parametrize("seed", range(20))
def test_a_filler_gets_most_of_each_bubble_and_is_held_before_it_ends(seed):
    rng, bubbles = random.Random(seed), Bubbles()
    step = [rng.choice((0.0002, 0.0002, 0.05, 0.2)) for _ in range(rng.randint(0, 20))] + [0.1]
    idle_s = filled_s = overrun_s = 0
    for number in range(60):
        for usual_s in step:
            length_s = usual_s * rng.uniform(0.98, 1.02)
            if number >= 30:
                idle_s += length_s
                filled_s += min(bubbles.usable_s(), length_s)
                overrun_s += max(bubbles.usable_s() - length_s, 0)
            bubbles.add(length_s)
    assert filled_s > 0.9 * idle_s
    assert overrun_s == 0


def test_nothing_is_filled_until_a_bubble_has_been_seen_twice():
    bubbles = Bubbles()
    for _ in range(2):
        assert bubbles.usable_s() == 0
        bubbles.add(1)
    assert 0.9 < bubbles.usable_s() < 1
