"""Jobs that span GPUs."""

import os
import time

import pytest
from watcher.sessions.rig import family, stopped, until

from slurm_colo import client
from slurm_colo.config.control import ControlSettings


def two_ranks(rig):
    launcher = rig.spawn("sh", "-c", "sleep 600 & sleep 600 & wait")
    until(lambda: len(family(launcher.pid)) == 3)
    rig.add(2, launcher.pid, gpu="A B")
    return family(launcher.pid) - {launcher.pid}


def start_control(rig, gpu):
    rig.add(1, os.getpid(), slo="p99:20ms", gpu=gpu)
    with client.request():
        time.sleep(0.03)


def test_one_gpus_slo_pauses_every_rank(rig):
    ranks = two_ranks(rig)
    start_control(rig, "B")
    with client.request():
        until(lambda: all(map(stopped, ranks)))
    until(lambda: not any(map(stopped, ranks)))


def test_a_server_holds_back_the_trainers_on_each_of_its_gpus(rig):
    trainers = rig.trainer(2, gpu="A"), rig.trainer(3, gpu="B")
    start_control(rig, "A B")
    with client.request():
        until(lambda: all(map(stopped, trainers)))
    rig.sync_until(lambda: "of 2 requests" in rig.summaries[1])


@pytest.mark.parametrize(
    "limit", [{"max_pause_s": 0.2}, {"max_pause_s": 3600, "min_share_window_s": 1}]
)
def test_the_limits_hold_for_the_job_as_a_whole(rig, script, limit):
    rig.stop_keeper()
    rig.settings = ControlSettings(**limit)
    rig.start_keeper()
    ranks = two_ranks(rig)
    script.paused = True  # as if the two GPUs' pauses always overlapped
    rig.sync()
    for expected in (True, False, True):
        until(lambda expected=expected: all(stopped(rank) == expected for rank in ranks))
