import random

import pytest

from slurm_colo.slo.bubbles import COLLISION_S, Bubbles

MAY_LOSE, STEP_S = 0.005, 1.0


def play(steps, skip=30):
    """The filled share of the bubbles, and the collisions, after the first steps."""
    bubbles, idle_s, filled_s, collisions = Bubbles(MAY_LOSE), 0, 0, 0
    for number, step in enumerate(steps):
        for at, (place, length_s) in enumerate(step):
            closes_s, reopens_s = bubbles.begin((number + at / len(step)) * STEP_S, place)
            bubbles.end(length_s)
            if number >= skip:
                idle_s += length_s
                filled_s += min(closes_s, length_s) + max(length_s - reopens_s, 0)
                collisions += not closes_s <= length_s <= reopens_s
    return filled_s / idle_s, collisions


@pytest.mark.parametrize("seed", range(20))
def test_a_filler_gets_most_of_each_bubble_and_is_held_before_it_ends(seed):
    rng = random.Random(seed)
    step = [rng.choice((0.0002, 0.0002, 0.05, 0.2)) for _ in range(rng.randint(0, 20))] + [0.1]
    steps = [[(None, each * rng.uniform(0.98, 1.02)) for each in step] for _ in range(60)]
    filled, collisions = play(steps)
    assert filled > 0.9 and collisions == 0


@pytest.mark.parametrize("seed", range(20))
def test_short_bubbles_that_come_and_go_do_not_spoil_the_forecast(seed):
    rng, steps = random.Random(seed), []
    usual = {place: rng.uniform(0.05, 0.2) for place in rng.sample(range(900), rng.randint(1, 5))}
    for number in range(60):
        found = {rng.randrange(900): 0.001 for _ in range(rng.randint(0, 6))} | usual
        steps.append([(900 * number + place, found[place]) for place in sorted(found)])
    filled, collisions = play(steps)
    assert filled > 0.85 and collisions == 0


@pytest.mark.parametrize("seed", range(20))
def test_bubbles_without_a_pattern_cost_no_more_than_the_pipeline_accepts(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 30)
    steps = [[(None, rng.uniform(0.002, 0.03)) for _ in range(count)] for _ in range(200)]
    assert play(steps, skip=0)[1] <= 200 * STEP_S * MAY_LOSE / COLLISION_S + 11


def test_a_few_long_bubbles_are_filled_though_their_places_never_repeat():
    rng = random.Random(1)
    places = sorted(rng.sample(range(10**6), 100))
    assert play([[(place, rng.uniform(0.1, 0.3))] for place in places])[0] > 0.9


def test_a_stage_that_may_lose_nothing_still_lends_a_long_pause():
    bubbles = Bubbles(0)
    for number in range(30):
        turns = bubbles.begin(number)
        bubbles.end(0.02 * number)
    assert turns == (0, 1)
