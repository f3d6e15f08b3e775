"""When the watcher holds a job that is swapped out, and what it counts."""

import time
from types import SimpleNamespace

import pytest

from slurm_colo.guard import Phase
from slurm_colo.watcher.apply.swap import Swaps
from slurm_colo.watcher.jobs.record import Delay
from slurm_colo.watcher.observe.swapping import SwapRecord, SwapState
from slurm_colo.watcher.sessions.mover import Amounts, Moved


class Job:
    """A job and its mover in one."""

    fixed, calls, moving, dormant, uuids, phase = False, 0, None, False, ("gpu",), Phase.RUNNING

    barred, movable_mib, wanted_mib, gpu = False, 0, 0, SimpleNamespace(total_mib=81920)

    def __init__(self, raw_id, swapped_mib, *, borrows=False):
        self.raw_id, self.swapped_mib, self.borrows = raw_id, swapped_mib, borrows
        self.waits, self.swap = bool(swapped_mib), SwapState()
        self.record = SimpleNamespace(swap=SwapRecord(1024), delay=Delay(most_credit_min=0))

    def amounts(self):
        return {"gpu": Amounts(self.movable_mib, self.swapped_mib, self.wanted_mib)}

    def allow_spill(self, _uuid, mib):
        self.spill_mib = mib

    def keep(self, *, held):
        self.held = held

    def outcome(self):
        pass

    save = outcome


@pytest.fixture
def follow(monkeypatch):
    def look_for(seconds, *jobs):
        by_id, said, began_s = {job.raw_id: job for job in jobs}, [], time.monotonic()
        swaps = Swaps(SimpleNamespace(jobs=by_id), SimpleNamespace(mover=by_id.get), said.append)
        for second in range(seconds + 1):
            monkeypatch.setattr(time, "monotonic", lambda at_s=began_s + second: at_s)
            swaps.look()
        monkeypatch.undo()
        return [notice.text for notice in said]

    return look_for


def test_a_borrower_waits_on_and_all_that_time_may_be_added_to_its_limit(follow):
    borrower = Job(1, 512, borrows=True)
    said = follow(150, borrower, Job(2, 0))
    assert borrower.held and len(said) == 2
    assert borrower.record.delay.time_held.held_s == pytest.approx(150)
    assert (borrower.record.delay.most_credit_min, borrower.record.swap.swaps) == (3, 1)


@pytest.mark.parametrize(("seconds", "held"), [(50, True), (70, False)])
def test_an_owner_runs_from_the_host_when_no_room_comes(follow, seconds, held):
    follow(seconds, owner := Job(1, 512), Job(2, 0, borrows=True))
    assert owner.held == held


def test_borrowers_that_wait_for_each_other_do_so_too(follow):
    jobs = Job(1, 512, borrows=True), Job(2, 512, borrows=True)
    follow(70, *jobs)
    assert not any(job.held for job in jobs)


def test_a_job_with_little_on_the_host_runs_and_has_its_time_made_up(follow):
    nearly, away = Job(1, 1024, borrows=True), Job(2, 512, borrows=True)
    nearly.movable_mib = 48 * 1024
    said = follow(100, nearly, away)
    assert (nearly.held, away.held) == (False, True)
    assert sum("runs more slowly" in text for text in said) == 1
    assert nearly.record.delay.time_held.held_s == pytest.approx(50)
    assert nearly.record.delay.lost_s == pytest.approx(50)


@pytest.mark.parametrize(("wanted_mib", "spills"), [(1024, False), (0, True)])
def test_an_allocation_that_does_not_use_the_hosts_memory_is_taken_not_to_be_able(
    follow, wanted_mib, spills
):
    job = Job(1, 0)
    job.wanted_mib, job.spill_mib, job.swap.spill_s = wanted_mib, 64, time.monotonic() - 9
    follow(1, job)
    assert (job.swap.spills, bool(job.spill_mib)) == (spills, not spills)


def test_a_job_that_is_ending_is_not_held_and_a_suspended_one_loses_no_time(follow):
    ending, suspended = Job(1, 512), Job(2, 512)
    ending.phase, suspended.phase = Phase.ENDING, Phase.SUSPENDED
    follow(10, ending, suspended)
    assert (ending.held, suspended.held, suspended.record.swap.wait_s) == (False, True, 0)


def test_a_borrower_that_is_barred_is_told_why_and_its_wait_is_made_up(follow):
    borrower = Job(1, 0, borrows=True)
    borrower.barred = True
    [said] = follow(100, borrower, Job(2, 0))
    assert "cannot be swapped" in said and borrower.record.swap.able is False
    assert borrower.record.swap.wait_s == pytest.approx(100)


@pytest.mark.parametrize(
    ("facts", "residue_mib", "seconds", "able"),
    [
        ({}, 1500, 9, True),
        ({"movable_mib": 0}, 0, 9, None),
        ({}, 30000, 2, True),
        ({}, 30000, 9, False),
        ({"fixed": True}, 0, 0, False),
        ({"waits": False}, 0, 0, False),  # it has a GPU process without the preload
    ],
)
def test_a_run_shows_whether_the_next_may_borrow(follow, facts, residue_mib, seconds, able):
    job = Job(1, 0)
    vars(job).update({"waits": True, "movable_mib": 512} | facts)
    job.swap.residue_mib = {"gpu": residue_mib}
    follow(seconds, job)
    assert job.record.swap.able is able


def test_a_job_is_told_when_its_wait_for_an_allocation_ends(follow):
    job = Job(1, 0)
    job.wanted_mib = 1024
    assert follow(3, job) == ["waiting for GPU memory, which another job is using"]
    job.wanted_mib = 0
    [said] = follow(3, job)
    assert said.startswith("its wait for GPU memory ended after")


def test_a_job_of_which_a_full_host_took_nothing_runs_on_and_is_left_alone_for_a_minute(follow):
    job = Job(1, 0)
    job.outcome = lambda: Moved(out=True, mib=0, took_s=0.1)
    assert (follow(0, job), job.held, job.record.swap.swaps) == ([], False, 0)
    assert job.swap.stuck_until_s == pytest.approx(time.monotonic() + 60, abs=5)
