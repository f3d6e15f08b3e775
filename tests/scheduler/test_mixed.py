"""On mixed nodes, --colo jobs queue by ticket, and join out of turn only within a GPU's turn."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from scheduler.queueing import NOW_S, Site, bound, job, node, running, settings

from slurm_colo.scheduler import snapshot
from slurm_colo.scheduler.actions import (
    Bind,
    CancelTickets,
    Demote,
    Recall,
    Release,
    RerankTicket,
    SubmitTicket,
)
from slurm_colo.scheduler.snapshot import Failure
from slurm_colo.slurm.ordinary_jobs import OrdinaryJobs
from slurm_colo.slurm.policy import Preemption
from slurm_colo.slurm.records import TOP_PRIORITY
from slurm_colo.slurm.request import Binding
from slurm_colo.slurm.tickets import Ticket

SMALL = "mem=1G&util=1"
SHARED, HELD, EMPTY = (("n1", number) for number in range(3))


def mixed(jobs, rival=None, holding=(1,)):
    ordinary = OrdinaryJobs({"n1": frozenset(holding)}, {"n1": rival} if rival else {})
    nodes = [node("n1", 3, "mixed", free_cpus=16)]
    return Site(nodes, jobs, settings(slurm={"mixed": True}), ordinary=ordinary)


def opener(limit_min, ago_s=0):
    return running(
        job(1, SMALL, time_limit_min=limit_min), "n1", 0, shards=2, bound_s=NOW_S - ago_s
    )


def only(kind, outcome):
    return [action for action in outcome.actions if isinstance(action, kind)]


@pytest.mark.parametrize(
    ("newcomer", "place"),
    [
        (job(4, SMALL, time_limit_min=99), SHARED),
        (job(4, "mem=80G", time_limit_min=99), EMPTY),
        (job(6, "mem=80G", time_limit_min=99, priority=101), EMPTY),
        (job(6, SMALL, time_limit_min=9), SHARED),
        (job(6, "mem=80G", time_limit_min=9), None),
        (job(6, SMALL, time_limit_min=10), None),
        (job(6, SMALL), None),
        (job(6, SMALL, time_limit_min=9, cpus=9), None),
    ],
)
def test_where_a_job_may_go_while_an_ordinary_one_waits(newcomer, place):
    site = mixed([opener(10, ago_s=60), newcomer], rival=job(5, cpus=8))
    site.tick()
    assert site.place(newcomer.job_id) == place


def test_an_earlier_jobs_ticket_keeps_the_empty_gpus():
    site = mixed([opener(10), job(2, "mem=80G&gpus=2"), job(3, "mem=80G"), job(4, SMALL)])
    assert set(site.tick().placed) == {"4"}


@pytest.mark.parametrize(("limit_min", "grace_s"), [(10, 30), (2880, 300), (None, 0)])
def test_a_job_with_an_equal_limit_may_follow_only_within_the_grace(limit_min, grace_s):
    for ago_s, joins in (grace_s, True), (grace_s + 1, False):
        site = mixed([opener(limit_min, ago_s), job(6, SMALL, time_limit_min=limit_min)], job(5))
        assert bool(site.tick().placed) == joins


@examples(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 200), st.none() | st.integers(1, 12), st.booleans())))
def test_no_stream_of_guests_holds_a_gpu_past_its_turn(arrivals):
    site = mixed([opener(10)], rival=job(2))
    for number, (gap_s, limit_min, oldest_has_ended) in enumerate(arrivals, 3):
        if oldest_has_ended and site.jobs:
            del site.jobs[next(iter(site.jobs))]
        site.submit(job(number, SMALL, time_limit_min=limit_min))
        if site.tick(gap_s).placed:
            assert site.elapsed_s + 60 * limit_min <= 630
        else:
            del site.jobs[str(number)]


def test_a_tickets_life():
    site = mixed([job(6, priority=70)], rival=job(5), holding=(0, 1, 2))
    [wish] = only(SubmitTicket, site.tick())
    assert (wish.job.job_id, wish.priority, wish.exclude) == ("6", 70, frozenset())

    ticket = job(7, name=wish.name, priority=70, reason="Priority")
    site.facts["tickets"] = [Ticket(ticket)]
    [wait] = site.tick().actions
    assert wait.text.endswith("it queues with the ordinary jobs for a turn")

    site.submit(job(6, priority=80))
    assert only(RerankTicket, site.tick()) == [RerankTicket(ticket, 80)]
    assert not only(RerankTicket, site.tick(9))

    won = replace(ticket, state="RUNNING")
    site.facts["tickets"] = [Ticket(won, (("n1", 2),))]
    bind, cancel = site.tick().actions
    assert (bind.binding.gpus, bind.first, cancel) == ((2,), True, CancelTickets([won]))


def test_a_refused_ticket_is_reported_and_not_asked_for_at_once():
    site = mixed([job(6)], rival=job(5), holding=(0, 1, 2))
    for partition in "gpu", "colo":
        [wish] = only(SubmitTicket, site.tick())
        assert wish.partition == partition
        site.facts["failures"] = [Failure(wish, "no account")]
    [wait] = site.tick().actions
    assert "Slurm refused its ticket (no account)" in wait.text
    site.facts["failures"] = []
    assert only(SubmitTicket, site.tick(31))


@pytest.mark.parametrize("waits", [{"dependency": "afterok:1"}, {"priority": 0}])
def test_only_lack_of_room_earns_a_ticket(waits):
    assert not only(SubmitTicket, mixed([job(6, **waits)], job(5), (0, 1, 2)).tick())


def test_a_job_that_an_ordinary_one_beat_to_its_gpu_is_parked_at_once():
    site = mixed([bound(job(6), Binding("n1", (1,), 75, NOW_S, "it fits"))])
    site.refuses = lambda job, node: "Resources"
    assert site.tick().parked["6"].reason == "an ordinary job took its GPU first"


def test_the_top_priority_of_a_bind_is_undone_once_the_job_runs():
    started = replace(opener(10), priority=TOP_PRIORITY)
    assert mixed([started]).tick().actions == [Demote(started)]


def test_a_closed_partitions_job_that_may_preempt_is_left_to_slurm():
    site = mixed([job(6)], holding=(0, 1, 2))
    site.facts["site"] = snapshot.Site(preemption=Preemption(False, {"gpu": ["scavenge"]}))
    site.facts["failures"] = [Failure(site.did(SubmitTicket)[0], "not this account")]
    assert [each.on_mixed for each in site.did(Release)] == [True]


def test_a_higher_tier_goes_before_a_higher_priority():
    site = mixed([job(6, "mem=80G", tier=2, priority=1)], rival=job(5, tier=1))
    assert site.tick().placed.keys() == {"6"}


@pytest.mark.parametrize(("won", "outcome"), [((1, 1), Bind), ((0, 1), Release)])
def test_a_job_of_two_nodes_takes_what_its_ticket_has_won(won, outcome):
    names, ordinary = ("n1", "n2"), OrdinaryJobs({}, {})
    nodes, chosen = [node(name, 2) for name in names], settings(slurm={"mixed": True})
    site = Site(nodes, [job(6, "mem=60G&node_count=2")], chosen, ordinary=ordinary)
    site.facts["site"] = snapshot.Site(can_change_gpu=False)  # or Slurm would be left to pick
    [wish] = site.did(SubmitTicket)
    ticket = job(7, name=wish.name, state="RUNNING")
    site.facts["tickets"] = [Ticket(ticket, tuple(zip(names, won, strict=True)))]
    assert len(site.did(outcome)) == 1


@pytest.mark.parametrize(("rival", "recalls"), [(None, 1), (job(1, priority=999), 0)])
def test_a_lease_runs_out_only_for_a_job_that_is_first_in_line(rival, recalls):
    holder = job(2, "mem=60G&lease=1m", time_limit_min=6000)
    waiter = job(3, waited_s=7200, time_limit_min=10)
    site = mixed([running(holder, "n1", 0, bound_s=NOW_S - 7200), waiter], rival, holding=(1, 2))
    outcome = site.tick()
    assert (len(only(Recall, outcome)), len(only(SubmitTicket, outcome))) == (recalls, 1)
