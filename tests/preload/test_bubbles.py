"""The preload finds a protected trainer's bubbles, in real processes."""

import pytest
from preload.rig import UUIDS
from watcher.sessions.rig import until

NCCL_STREAM = 77


class Told:
    """Stands in for a Pipeline, and keeps the place of each GPU's present bubble."""

    def __init__(self):
        self.now, self.all, self.gone = {}, [], False

    def idle(self, _peer, uuid, place):
        self.now[UUIDS.index(uuid)] = place
        self.all.append(place)

    def busy(self, _peer, length_s, uuid):
        assert length_s >= 0
        del self.now[UUIDS.index(uuid)]

    def left(self, _peer):
        self.gone = True

    def decide(self):
        pass


@pytest.fixture
def told(rig):
    rig.add_job(1, slowdown=1.03)
    return rig.pipelines.setdefault(1, Told())


def test_a_bubble_lasts_from_the_end_of_the_queued_work_to_the_next_launch(rig, told):
    program = rig.program()
    program("cuda.double_run_to(0), launch(5)")
    assert program.waits(0.1) and not told.all
    program("cuda.double_run_to(5)")
    until(lambda: told.now == {0: 5})
    program("launch()")
    until(lambda: not told.now)
    program.kill()
    until(lambda: told.gone)
    assert not rig.signals


@pytest.mark.parametrize(
    ("receive", "steps"),
    [
        ("launch(1, COLLECTIVE)", 1),
        (f"wait({NCCL_STREAM}), launch(1, COLLECTIVE, {NCCL_STREAM}), wait()", 3),
    ],
)
def test_work_that_is_queued_behind_nccl_does_not_hide_a_bubble(rig, told, receive, steps):
    program = rig.program()
    program(f"cuda.double_run_to(0), [(launch(100), {receive}) for _ in range(4)], launch()")
    for number in range(4):
        received = number * (100 + steps)
        program(f"cuda.double_run_to({received + 50})")
        until(lambda: not told.now)
        program(f"cuda.double_run_to({received + 100})")
        until(lambda n=number: told.now == {0: 100 * (n + 1)})
    assert told.all == [100, 200, 300, 400]


def test_each_gpu_has_its_own_bubbles(rig, told):
    program = rig.program()
    program("cuda.double_run_to(3), launch(3), cuda.double_choose(1), launch(2)")
    until(lambda: told.now == {0: 3})
    program("cuda.double_run_to(5)")
    until(lambda: told.now == {0: 3, 1: 2})


def test_a_job_that_accepts_more_slowdown_tells_of_none(rig, told):
    rig.add_job(1, slowdown=1.2)
    program = rig.program()
    program("launch(5), wait(), launch()")
    assert program.waits(0.1) and not told.all
