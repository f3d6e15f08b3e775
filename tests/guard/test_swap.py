import pytest
from guard.node import GIB, gpu, job
from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.guard import Evict, Guard, NodeSnapshot, SloView, Spill, SwapIn, SwapOut, SwapView
from slurm_colo.guard.swap import can_get, residue_limit_mib


def swappable(number, used, out=0, wanted=0, borrows=False, more=None, **facts):
    """Sizes are in GiB. It keeps 1 of them on the GPU."""
    movable = max(used - 1, 0) * GIB
    swap = SwapView(out * GIB, movable, wanted_mib=wanted * GIB, **facts)
    return job(number, used, 80, borrows=borrows, waits=True, swap=swap, **more or {})


def moves(*jobs, host=80):
    actions = Guard(120).step(NodeSnapshot(0, [gpu(*jobs)], host * GIB))
    return [(type(each), each.job_id, round(getattr(each, "mib", 0) / GIB)) for each in actions]


TRAINER = {"slowdown": 2, "done_s": 100}


@pytest.mark.parametrize(
    "jobs, expected",
    [
        # An idle owner makes room for a borrower, and only as much as that lacks.
        (
            [swappable(1, 48, idle_s=600), swappable(2, 0, wanted=45, borrows=True)],
            (SwapOut, 1, 13),
        ),
        ([swappable(1, 48, idle_s=599), swappable(2, 0, wanted=45, borrows=True)], None),
        ([swappable(1, 48, idle_s=9999), swappable(2, 30, borrows=True)], None),
        # It has its GPU back when it asks, and the borrower has it once there is room.
        ([swappable(1, 35, 13, waiting_s=1), swappable(2, 45, borrows=True)], (SwapOut, 2, 13)),
        ([swappable(1, 35, 13, waiting_s=1), swappable(2, 31, 14, borrows=True)], (SwapIn, 1, 13)),
        ([swappable(1, 48), swappable(2, 31, 14, borrows=True, waiting_s=9)], None),
        ([swappable(1, 3), swappable(2, 31, 14, borrows=True, waiting_s=9)], (SwapIn, 2, 14)),
        ([swappable(1, 3), swappable(2, 31, 14, borrows=True)], None),  # it has not asked
        # A session's burst goes first, as far as the trainer accepts the slowdown.
        (
            [swappable(1, 60, more=TRAINER), swappable(2, 0, 0, 30, True, bursty=True)],
            (SwapOut, 1, 10),
        ),
        (
            [
                swappable(1, 50, 10, waiting_s=9, more=TRAINER | {"lost_s": 200}),
                swappable(2, 30, borrows=True, bursty=True),
            ],
            (SwapOut, 2, 10),
        ),
        # One move at a time, and no server with an SLO is moved while it is in use.
        ([swappable(1, 35, 13, waiting_s=1), swappable(2, 45, borrows=True, moving=True)], None),
        (
            [swappable(1, 0, wanted=40), swappable(2, 45, borrows=True, more={"slo": SloView()})],
            None,
        ),
        # A job that has just come back stays for a while, but not against an owner.
        ([swappable(1, 35, 13, waiting_s=1), swappable(2, 45, back_s=9, move_s=1)], None),
        # An owner without the preload cannot wait, so its room is made ahead.
        ([job(1, 4, 50), swappable(2, 45, borrows=True)], (SwapOut, 2, 15)),
        # So is that of a borrower that has proved to lack it, and would fail for good.
        ([swappable(1, 48, idle_s=600), job(2, 1, 80, borrows=True)], (SwapOut, 1, 47)),
        ([swappable(1, 48, idle_s=600), job(2, 1, 80, borrows=True, restartable=True)], None),
        ([swappable(1, 48), job(2, 1, 80, borrows=True)], None),
    ],
)
def test_who_is_moved(jobs, expected):
    assert moves(*jobs) == [expected] * bool(expected)


def test_a_restartable_job_that_has_waited_long_is_requeued():
    waiter = swappable(2, 31, 14, borrows=True, waiting_s=1800)
    assert moves(swappable(1, 48), waiter) == []
    assert moves(swappable(1, 48), waiter._replace(restartable=True)) == [(Evict, 2, 0)]


def unmovable(number, used, **more):
    return job(number, used, 80, borrows=True, waits=True, swap=SwapView(), **more)


@pytest.mark.parametrize(
    ("waited_s", "restartable", "evicted"), [(9, True, 1), (9, False, 0), (1, True, 0)]
)
def test_a_borrower_that_proves_unswappable_leaves_only_with_consent(
    waited_s, restartable, evicted
):
    owner = swappable(1, 35, 13, waiting_s=waited_s)
    assert moves(owner, unmovable(2, 45, restartable=restartable)) == [(Evict, 2, 0)] * evicted


@pytest.mark.parametrize(
    ("owner", "reserved", "borrower", "limit"),
    [
        (swappable(1, 9), 50, unmovable(2, 1), 29.25),  # what the owner was not promised
        (swappable(1, 9, 39), 80, unmovable(2, 1), 3.5),  # what NCCL's buffers take
        (swappable(1, 78), 80, unmovable(2, 1), 1.25),
        (swappable(1, 9), 50, unmovable(2, 1, restartable=True), None),
        # Or two borrowers could each take half of what both need.
        (swappable(1, 9, borrows=True), 50, unmovable(2, 1), 29.25),
        (swappable(3, 9, borrows=True), 50, unmovable(2, 1), None),
        # The owner must wait for its end, so nothing may delay that.
        (swappable(1, 35, 13), 50, unmovable(2, 45), None),
        (swappable(1, 70, wanted=9), 80, unmovable(2, 2), None),
    ],
)
def test_what_a_borrower_may_take_and_not_give_back(owner, reserved, borrower, limit):
    both = gpu(owner._replace(reserved_mib=reserved * GIB), borrower)
    assert residue_limit_mib(both, borrower) == (limit and limit * GIB)


def waits(*jobs, host=80, beside=()):
    """Whether the last job's allocation does."""
    here = gpu(*jobs)
    node = NodeSnapshot(0, [here, *beside], host * GIB)
    return can_get(node, here, jobs[-1], jobs[-1].swap.wanted_mib)


def test_an_allocation_fails_only_if_waiting_cannot_help():
    assert waits(swappable(1, 48), swappable(2, 0, wanted=70, borrows=True))
    assert not waits(swappable(1, 48), swappable(2, 20, wanted=70, borrows=True))
    both = swappable(1, 40, wanted=20), swappable(2, 39, wanted=20, borrows=True)
    assert waits(*both) and waits(*reversed(both), host=1) and not waits(*both, host=1)


def test_a_job_that_needs_the_whole_gpu_lets_the_others_finish_first():
    large, small = swappable(1, 77, wanted=3), swappable(2, 2, wanted=7, borrows=True)
    assert moves(large, small) == [(SwapOut, 1, 6)]
    assert waits(small, large)
    away = swappable(1, 20, 57, wanted=3)
    assert waits(swappable(2, 9, borrows=True), away)
    assert moves(away) == [(SwapIn, 1, 57)]


@pytest.mark.parametrize(
    ("large", "expected"),
    [
        (swappable(1, 77, wanted=3, spills=True), [(SwapOut, 1, 1)]),
        (swappable(1, 1, wanted=79, spills=True), [(Spill, 1, 1)]),
        (swappable(1, 78.75, 1.25, waiting_s=9, spills=True), []),
        (swappable(1, 1, wanted=79), []),
    ],
)
def test_a_job_that_nearly_fits_beside_a_residue_has_the_rest_on_the_host(large, expected):
    assert moves(swappable(2, 1, 40, idle_s=600), large) == expected


def test_a_neighbour_that_waits_on_another_gpu_for_a_running_job_is_no_deadlock():
    here = swappable(1, 40, wanted=39), swappable(2, 39, wanted=39, borrows=True)
    assert not waits(*here, host=1)
    there = gpu(swappable(1, 40, wanted=39), swappable(3, 39))._replace(uuid="other")
    assert waits(swappable(1, 40), here[1], host=1, beside=[there])


@pytest.mark.parametrize(
    ("lost_s", "owner", "turn"),
    [
        (700, {"done_s": 1000}, True),
        (500, {"done_s": 1000}, False),
        (700, {"done_s": 1000, "lost_s": 200}, False),
        (700, {"done_s": 1000, "serves": True}, False),
    ],
)
def test_a_borrower_that_is_far_behind_gets_a_turn_out_of_what_the_owner_can_spare(
    lost_s, owner, turn
):
    behind = swappable(2, 31, 14, borrows=True, waiting_s=9, more={"lost_s": lost_s})
    assert moves(swappable(1, 48, more=owner), behind) == [(SwapOut, 1, 13)] * turn


@given(
    st.lists(st.tuples(st.integers(2, 60), st.booleans(), st.booleans()), min_size=2, max_size=4),
    st.integers(2, 40),
)
def test_some_job_always_gets_its_memory_back_within_the_hosts(jobs, spare):
    """All wait, in a host that holds little more than what the GPU cannot."""
    sizes, left = [size * GIB for size, _, _ in jobs], 76 * GIB
    on = [GIB + (part := min(size - GIB, left), left := left - part)[0] for size in sizes]
    host_mib = sum(sizes) - sum(on) + spare * GIB
    guard, began_with = Guard(120), [a == b for a, b in zip(on, sizes, strict=True)]
    for _ in range(200):
        views = [
            swappable(n, on[n] / GIB, out / GIB, 0, borrows, waiting_s=out > 0, bursty=bursty)
            for n, (_, borrows, bursty) in enumerate(jobs)
            for out in [sizes[n] - on[n]]
        ]
        if not (actions := guard.step(NodeSnapshot(0, [gpu(*views)], host_mib))):
            break
        [move] = actions
        on[move.job_id] += move.mib if isinstance(move, SwapIn) else -move.mib
        assert sum(on) <= 80 * GIB and sum(sizes) - sum(on) <= host_mib
    assert not actions
    assert any(a == b for a, b in zip(on, sizes, strict=True)) and any(began_with)
