"""On mixed nodes, --colo jobs join out of turn only within the turn that a GPU has."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.config import Settings, SlurmSettings
from slurm_colo.model import ColoError
from slurm_colo.scheduler.backfill import Turns
from slurm_colo.scheduler.mixed import Mixed
from slurm_colo.slurm import commands
from slurm_colo.slurm.ordinary_jobs import Rivals
from slurm_colo.slurm.records import Node
from slurm_colo.slurm.request import Binding

NODE = Node("n1", "mixed", 16, 65536, frozenset(), frozenset(range(3)))
SHARED, HELD, EMPTY = (("n1", number) for number in range(3))


def job(job_id, limit_min, priority=1, cpus=1, state="PENDING"):
    return SimpleNamespace(
        array_id=job_id,
        priority=priority,
        time_limit_min=limit_min,
        cpus=cpus,
        mem_mib=1024,
        state=state,
        pending=state == "PENDING",
    )


def turns_at(now_s, tenants, rival=None):
    """`tenants`: each job on the shared GPU, with the time of its bind. Job 1 won the GPU."""
    turns = Turns([NODE], Rivals({"n1": frozenset([1])}, {"n1": rival} if rival else {}), now_s)
    for tenant, bound_s in tenants:
        binding = Binding("n1", (0,), 10, bound_s, "", guest=tenant.array_id != 1)
        turns.seat(tenant, binding, just_bound=bound_s == now_s)
    return turns


@pytest.mark.parametrize(
    ("newcomer", "open_to_it"),
    [
        (job(4, 99), {SHARED, EMPTY}),
        (job(6, 99, priority=2), {SHARED, EMPTY}),
        (job(6, 9), {SHARED}),
        (job(6, 10), set()),
        (job(6, None), set()),
        (job(6, 9, cpus=9), set()),
    ],
)
def test_what_is_open_to_a_job_while_another_waits(newcomer, open_to_it):
    turns = turns_at(60, [(job(1, 10, state="RUNNING"), 0)], rival=job(5, 10, cpus=8))
    assert set(turns.open_to(newcomer)) == open_to_it


def test_an_earlier_jobs_ticket_keeps_the_empty_gpus():
    turns = turns_at(60, [(job(1, 10), 0)])
    turns.claim(["n1"])
    assert set(turns.open_to(job(6, 10))) == {SHARED}


@pytest.mark.parametrize(("limit_min", "grace_s"), [(10, 30), (2880, 300), (None, 0)])
def test_a_job_with_an_equal_limit_may_follow_only_within_the_grace(limit_min, grace_s):
    opener, rival, newcomer = job(1, limit_min), job(5, 10), job(6, limit_min)
    assert set(turns_at(grace_s, [(opener, 0)], rival).open_to(newcomer)) == {SHARED}
    assert not set(turns_at(grace_s + 1, [(opener, 0)], rival).open_to(newcomer))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 200), st.none() | st.integers(1, 12), st.booleans())))
def test_no_stream_of_guests_holds_a_gpu_past_its_turn(arrivals):
    tenants, now_s = [(job(1, 10), 0)], 0
    for gap_s, limit_min, oldest_has_ended in arrivals:
        now_s += gap_s
        del tenants[:oldest_has_ended]
        if SHARED in turns_at(now_s, tenants, rival=job(2, 10)).open_to(job(3, limit_min)):
            assert now_s + 60 * limit_min <= 630
            tenants.append((job(3, limit_min), now_s))


def test_the_dispatcher_places_nothing_under_an_old_controller(monkeypatch):
    monkeypatch.setattr(commands, "run", lambda *_: "SLURM_VERSION           = 23.11.4\n")
    with pytest.raises(ColoError, match=r"24\.11 or later, and this is 23\.11"):
        Mixed(Settings(slurm=SlurmSettings(mixed=True)), None).begin([], 0)
