import pytest
from guard.node import GIB, Node, gpu, job, leaving, only
from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.guard import Cancel, Evict, NodeSnapshot, Notify, Phase, Starved
from slurm_colo.guard.memory import make_room

LENDS = {"restartable": True}
BORROWS = {"restartable": True, "borrows": True}
DECLARED = {"declared": True}


@pytest.mark.parametrize(
    "jobs, left",
    [
        # Borrowers go before the owner's next allocation, the youngest first.
        (
            [job(1, 40, 80, **LENDS), job(2, 30, 70, **BORROWS), job(3, 9, 40, **BORROWS)],
            {3: Evict},
        ),
        ([job(1, 40, 80, **LENDS), job(2, 30, 70, **BORROWS), job(3, 7, 40, **BORROWS)], {}),
        ([job(2, 40, 70, **BORROWS), job(3, 40, 40, **BORROWS)], {}),
        ([job(1, 40, 80, **LENDS), job(2, 39, 70, phase=Phase.SUSPENDED, **BORROWS)], {2: Evict}),
        ([job(1, 40, 80, **LENDS), job(2, 39, 70, borrows=True)], {}),  # it withdrew its consent
        ([job(1, 4, 80), job(2, 39, 70, **BORROWS)], {2: Evict}),  # and here the owner did
        ([job(1, 40, 80, **LENDS), job(2, 0, 70, peak_mib=39 * GIB, **BORROWS)], {2: Evict}),
        ([job(1, 40, 80, **LENDS), job(2, 0, 41, **DECLARED, **BORROWS)], {2: Evict}),
        # Declared memory is lent only if allocations can wait for it.
        ([job(1, 4, 60, **DECLARED, **LENDS), job(2, 50, 55, **BORROWS)], {2: Evict}),
        ([job(1, 4, 60, waits=True, **DECLARED), job(2, 50, 55, **BORROWS)], {}),
        # A job past its own limit stays only while it takes nothing that is reserved.
        ([job(1, 0, 40, **DECLARED), job(2, 54, 20, **DECLARED)], {2: Cancel}),
        ([job(1, 0, 40, **DECLARED), job(2, 54, 20, **DECLARED, **LENDS)], {2: Evict}),
        ([job(1, 0, 40, **DECLARED), job(2, 40, 20, **DECLARED)], {}),
        ([job(1, 0, 40, **DECLARED), job(2, 40.3, 40, **DECLARED)], {}),
        ([job(1, 0, 40, waits=True, **DECLARED), job(2, 54, 20, **DECLARED)], {}),
        ([job(1, 0, 40, phase=Phase.ENDING), job(2, 54, 20, **DECLARED)], {}),
        ([job(2, 70, 20, **DECLARED)], {}),
        # One that outgrew our guess is spared if a neighbour can be moved instead.
        ([job(1, 5, 40), job(2, 30, 20), job(3, 15, 20, **LENDS)], {3: Evict}),
        ([job(1, 5, 40), job(2, 60, 20), job(3, 15, 20, **LENDS)], {2: Cancel}),
    ],
)
def test_who_gives_way(jobs, left):
    assert leaving(Node().step(*jobs)) == left


def test_an_offender_is_told_once_and_its_log_names_the_cause():
    node, modest = Node(), job(1, 0, 40, **DECLARED)
    [told] = node.step(modest, job(2, 30, 20, **DECLARED))
    assert "uses 30 GiB of GPU memory, more than the 20 GiB of its --colo-mem" in told.text
    [cancel] = node.step(modest, job(2, 54, 20, **DECLARED))
    assert "54 GiB" in cancel.why and "reserved for another job" in cancel.why


JOBS = st.lists(
    st.fixed_dictionaries(
        {
            "used": st.integers(0, 50),
            "reserved": st.integers(1, 50),
            "phase": st.sampled_from(Phase),
            **dict.fromkeys(("restartable", "declared", "borrows", "waits"), st.booleans()),
            **dict.fromkeys(("ran_out", "out_of_credit"), st.booleans()),
        }
    ),
    max_size=5,
)


@given(JOBS)
def test_nobody_is_restarted_unasked_or_cancelled_within_its_reservation(facts):
    jobs = [job(number, **each) for number, each in enumerate(facts)]
    both = [gpu(*jobs), gpu(*jobs, uuid="its second")]
    actions = only(Evict | Cancel, Node().guard.step(NodeSnapshot(0, both)))
    assert len(actions) == len(leaving(actions))
    for action in actions:
        victim = jobs[action.job_id]
        assert not victim.phase.departs
        assert victim.restartable == isinstance(action, Evict)
        assert victim.restartable or victim.memory_mib > victim.reserved_mib


@pytest.mark.parametrize(
    "jobs, room, ours, requeued",
    [
        ([job(1, 0, 75, **BORROWS), job(2, 4, 80, **LENDS)], 75, True, True),
        ([job(1, 4, 80, **LENDS), job(2, 50, 70, **BORROWS)], 30, True, True),
        ([job(1, 10, 12), job(2, 50, 60)], 30, True, False),
        ([job(1, 4, 5, **DECLARED, **LENDS), job(2, 50, 60)], 5, False, False),
        ([job(1, 0, 40, **DECLARED), job(2, 54, 60)], 26, True, False),
        ([job(1, 70, 80, **LENDS)], None, None, False),  # it would have failed without --colo
    ],
)
def test_whose_fault_it_is_when_a_job_runs_out(jobs, room, ours, requeued):
    actions = Node().step(jobs[0]._replace(ran_out=True), *jobs[1:])
    assert only(Starved, actions) == ([Starved(1, room * GIB, ours)] if room else [])
    assert [each.warn for each in only(Evict, actions)] == [False] * requeued
    assert len(only(Notify, actions)) == (bool(room) and not requeued)


def test_a_neighbour_that_has_just_left_is_still_to_blame():
    node, victim = Node(), job(1, 10, 12)
    node.step(victim, job(2, 60, 60))
    assert only(Starved, node.step(victim._replace(ran_out=True))) == [Starved(1, 20 * GIB, True)]


def test_who_leaves_for_an_allocation_that_waits():
    others = job(1, 20, 30, **BORROWS), job(2, 10, 30, **BORROWS), job(3, 30, 15), job(4, 9, 9)

    def answer(wanted, reserved=70, others=others, free=1):
        actions = make_room(gpu(job(9, 1, reserved), *others), 9, wanted * GIB, free * GIB)
        return actions if actions is None else leaving(actions)

    assert answer(5) == {2: Evict}
    assert answer(12) == {2: Evict, 1: Evict}
    assert answer(40) == {2: Evict, 1: Evict, 3: Cancel}
    assert answer(40, reserved=30) is None  # it is past its own reservation
    assert answer(65) is None
    assert answer(5, free=6) is None  # the GPU was not full
    assert answer(5, others=[job(1, 20, 30, phase=Phase.LEAVING)]) == {}
    assert answer(5, others=[job(1, 20, 30, borrows=True)]) == {}
    assert make_room(gpu(*others), 2, GIB, 0) is None  # a borrower
