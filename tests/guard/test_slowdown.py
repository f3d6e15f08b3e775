from collections import Counter

import pytest
from guard.node import Node, job, leaving, only
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.guard import Charge, Evict, Hold, Probe, SloView
from slurm_colo.guard.cycle import duties
from slurm_colo.guard.loads import own_load_pct

OWNER = job(1, load=0.6, placed_load=0.6, done_s=1000)
BORROWER = job(2, load=1, borrows=True, restartable=True, done_s=1000)


def step(*jobs):
    node = Node()
    node.step(*jobs, util_pct=100)
    return node.step(*jobs, util_pct=100)


def test_nobody_is_held_while_the_others_can_afford_a_burst():
    assert not duties(step(OWNER, BORROWER))
    assert set(duties(step(OWNER._replace(lost_s=200), BORROWER))) == {2}
    assert not leaving(step(OWNER, BORROWER._replace(lost_s=369)))
    assert leaving(step(OWNER, BORROWER._replace(lost_s=371))) == {2: Evict}


@pytest.mark.parametrize(
    "owner, borrower",
    [({}, {"pausable": False}), ({"slo": SloView()}, {}), ({"protected": True}, {})],
)
def test_who_is_never_held_for_a_neighbours_pace(owner, borrower):
    pressed = OWNER._replace(lost_s=200, **owner)
    assert not duties(step(pressed, BORROWER._replace(**borrower)))


@given(st.floats(0.05, 1), st.floats(0.2, 4), st.floats(1.1, 2))
def test_holding_keeps_the_owner_within_the_slowdown_that_it_accepts(load, theirs, slowdown):
    owner = job(1, load=load, placed_load=load, slowdown=slowdown)
    actions = step(owner, BORROWER._replace(load=theirs))
    lost_s = sum(each.lost_s for each in only(Charge, actions) if each.job_id == 1)
    assert 1 - lost_s >= 1 / slowdown - 1e-9


def test_a_job_that_gets_far_more_than_it_was_placed_for_is_held_without_a_probe():
    actions = step(job(1, share=0.5, placed_load=0.6), job(2, share=0.5, placed_load=0.05))
    assert [each.job_id for each in only(Hold, actions)] == [2]
    assert not only(Probe, actions)


@settings(max_examples=15)
@given(st.integers(2, 8), st.integers(10, 400), st.sampled_from([96, 100]))
def test_measuring_costs_a_job_at_most_one_percent(count, turnover_s, util_pct):
    """Tasks of a sweep come and go. Their loads are not known, and fit the GPU."""
    node, held_s, ran_s = Node(), Counter(), Counter()
    for now_s in range(1500):
        first = now_s // turnover_s
        jobs = [job(n, placed_load=0.9 / count) for n in range(first, first + count)]
        ran_s.update(each.job_id for each in jobs)
        probes = only(Probe, node.step(*jobs, util_pct=util_pct))
        held_s.update(number for probe in probes for number in probe.held)
    assert all(held_s[number] <= 0.01 * ran_s[number] for number in ran_s)
    assert util_pct == 100 or not held_s


def test_a_probe_finds_loads_that_even_shares_hide():
    node, jobs = Node(), [job(n, share=0.5, placed_load=0.5, slowdown=9) for n in (1, 2)]
    steps = [node.step(*jobs, util_pct=100) for _ in range(400)]
    assert not only(Charge, steps[100])
    assert {probe.job_id for actions in steps for probe in only(Probe, actions)} == {1, 2}
    assert [each.lost_s for each in only(Charge, steps[-1])] == [0.5, 0.5]


def test_holds_end_when_the_load_does():
    node, owner = Node(), job(1, share=0.5, placed_load=0.6)
    greedy = job(2, share=0.5, placed_load=0.05)
    assert duties(node.step(owner, greedy, util_pct=100) + node.step(owner, greedy, util_pct=100))
    steps = [node.step(owner, greedy._replace(share=0.02), util_pct=62) for _ in range(30)]
    assert not any(steps[20:])


@pytest.mark.parametrize(
    "share, gpu, learned",
    [(30, 60, 30), (45, 100, None), (90, 100, 90), (0, 100, None), (30, None, None)],
)
def test_a_share_is_a_load_only_if_the_job_got_what_it_wanted(share, gpu, learned):
    assert own_load_pct(share, gpu, alone=False) == learned
