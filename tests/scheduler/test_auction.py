import itertools
import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slurm_colo.config import FairnessSettings
from slurm_colo.placement.fairness import Contender, partial_allocation, proportionally_fair, turns

seeded = settings(derandomize=True, deadline=None, max_examples=60)
lots = st.integers(1, 8)
shares = st.floats(0.25, 32)


def contender(widths, waited_s=0, held=0):
    return Contender(widths, waited_s, 3600, 3600 * (sum(widths) + held / 2), held)


contenders = st.lists(
    st.builds(
        contender,
        st.lists(st.sampled_from([1, 1, 2, 4]), min_size=1, max_size=4),
        st.floats(0, 1e5),
        st.integers(0, 20),
    ),
    min_size=1,
    max_size=4,
)


def test_rho_is_one_for_a_user_who_gets_their_share_at_once():
    user = Contender([1] * 8, waited_s=0, longest_s=100, work_s=800, held=0)
    assert [user.rho(4, more) for more in (2, 4, 8)] == [2, 1, 0.5]


@seeded
@given(contenders, shares, lots)
def test_no_division_beats_the_proportionally_fair_one(users, share, lot):
    def product(counts):
        return math.prod(user.rho(share, n) for user, n in zip(users, counts, strict=True))

    bids = [user.bid(share, lot) for user in users]
    _, counts = proportionally_fair(bids, lot)
    divisions = [each for each in itertools.product(*([0, *b] for b in bids)) if sum(each) <= lot]
    assert tuple(counts) in divisions
    assert product(counts) == pytest.approx(min(map(product, divisions)))


@seeded
@given(contenders, shares, lots)
def test_a_winner_keeps_between_one_eth_and_all_of_its_part(users, share, lot):
    bids = [user.bid(share, lot) for user in users]
    _, counts = proportionally_fair(bids, lot)
    for kept, count in zip(partial_allocation(bids, lot), counts, strict=True):
        assert count / math.e - 1e-9 <= kept <= count


def test_a_winner_pays_what_it_costs_the_others():
    linear = {count: math.log(count) + 10 for count in range(1, 9)}
    assert partial_allocation([linear], 8) == [8]
    assert partial_allocation([linear, linear], 8) == pytest.approx([2, 2])


@seeded
@given(contenders, shares, st.integers(0, 40), st.floats(0, 1))
def test_every_job_gets_one_turn(users, share, free, f):
    taken = Counter(turns(dict(enumerate(users)), share, free, FairnessSettings(f=f)))
    assert taken == {number: len(user.widths) for number, user in enumerate(users)}


@seeded
@given(contenders, shares)
def test_with_f_at_one_a_freed_gpu_goes_to_the_worst_off(users, share):
    users = [replace(user, widths=[1]) for user in users]
    first = users[next(turns(dict(enumerate(users)), share, 1, FairnessSettings(f=1)))]
    if without := [user.waited_s for user in users if not user.held]:
        assert (first.held, first.waited_s) == (0, max(without))
    else:
        assert first.rho(share) == max(user.rho(share) for user in users)


def test_a_lower_f_gives_the_gpu_to_whoever_gains_most():
    users = {"worst off": contender([1] * 9, 500, held=2), "gains most": contender([1], held=1)}
    first = [next(turns(users, 8, 1, FairnessSettings(f=f))) for f in (0.8, 0)]
    assert first == ["worst off", "gains most"]


def test_what_the_winners_pay_goes_to_those_who_did_not_bid():
    users = {
        name: contender([1] * 8, held=held) for name, held in zip("abc", (0, 0, 9), strict=True)
    }
    lot = itertools.islice(turns(users, 4, 8, FairnessSettings(f=0.5)), 5)
    assert "".join(lot) == "aabbc"


def test_users_with_long_queues_end_up_with_equal_shares():
    users = {"heavy": contender([1] * 400, held=6), "light": contender([1] * 40)}
    assert Counter(itertools.islice(turns(users, 8, 1, FairnessSettings()), 10))["light"] == 8


def test_a_large_job_does_not_lose_every_auction():
    small = {number: contender([1]) for number in range(4)}
    for waited_s, wins in (599, False), (601, True):
        users = small | {"large": contender([4], waited_s)}
        assert (next(turns(users, 1, 4, FairnessSettings(f=0))) == "large") == wins
