"""Whether an allocation that finds its GPU full is told to wait, on a node that swaps."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from guard.node import GIB, gpu, job

from slurm_colo.guard import NodeSnapshot, Phase, SwapView
from slurm_colo.watcher.cycle import Cycle
from slurm_colo.watcher.observe.swapping import SwapRecord, SwapState
from slurm_colo.watcher.sessions.registry import Shortage


def waits_for_room(seen, nvml_gib, wanted_gib, now_s=0, left_s=-math.inf):
    record = SimpleNamespace(swap=SwapRecord(80 * GIB))
    jobs = {n: SimpleNamespace(record=record, swap=SwapState()) for n in (1, 2)}
    reading = SimpleNamespace(memory_mib=nvml_gib * GIB)
    sampler = SimpleNamespace(readings={"GPU": reading}, read_s=math.inf, left_s=lambda _: left_s)
    settings, sessions = Mock(watcher=Mock(swap_mib=80 * GIB)), Mock()
    cycle = Cycle(settings, SimpleNamespace(jobs=jobs), sampler, sessions, Mock())
    cycle._swaps = Mock()
    cycle._snapshot = lambda: NodeSnapshot(now_s, [seen])
    return sessions.preloads.make_room(Shortage(2, "GPU", wanted_gib * GIB, 0))


@pytest.mark.parametrize(
    ("neighbour_gib", "nvml_gib", "waits"),
    [
        (60, 61, True),  # nothing there can move, but the neighbour will end
        (0, 61, True),  # its process has ended, and the driver has yet to free the memory
        (0, 1, False),  # the GPU is not full, so a limit has refused it
    ],
)
def test_a_borrower_is_refused_only_when_waiting_cannot_help(neighbour_gib, nvml_gib, waits):
    borrower = job(2, 1, 80, borrows=True, waits=True, swap=SwapView(wanted_mib=40 * GIB))
    assert waits_for_room(gpu(job(1, neighbour_gib, 60), borrower), nvml_gib, 40) == waits


@pytest.mark.parametrize(
    ("age_s", "wanted_gib", "waits"), [(1, 48, True), (61, 48, False), (1, 80, False)]
)
def test_a_new_job_waits_for_what_the_last_one_left_behind(age_s, wanted_gib, waits):
    seen = gpu(new := job(2, 1, 50, waits=True))._replace(stray_mib=40 * GIB)
    assert waits_for_room(seen, 41, wanted_gib, new.began_s + age_s) == waits


@pytest.mark.parametrize(
    ("ago_s", "stray_gib", "waits"),
    [
        (-math.inf, 0, True),  # the last reading still has the borrower in it
        (1, 29, True),
        (1, 0, False),
        (61, 29, False),
    ],
)
def test_an_owner_waits_for_what_its_borrower_left_behind(ago_s, stray_gib, waits):
    seen = gpu(owner := job(2, 1, 80, waits=True))._replace(stray_mib=stray_gib * GIB)
    now_s = owner.began_s + 3600
    assert waits_for_room(seen, 30, 70, now_s, now_s - ago_s) == waits


def test_an_owner_waits_for_a_leaving_borrower_whose_process_is_out_of_sight():
    owner, borrower = job(2, 1, 80, waits=True), job(1, 0, 30, borrows=True, phase=Phase.ENDING)
    seen = gpu(borrower, owner)._replace(stray_mib=29 * GIB)
    assert waits_for_room(seen, 30, 70, owner.began_s + 3600)
