"""Runs replays side by side, each in a process of its own."""

import gc
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from slurm_colo.config import PlacementSettings
from slurm_colo.model import ColoError
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import WaitTooLongError, replay
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.workload import Workload

Progress = Callable[[int, int], object]  # is told how many jobs have ended, and of how many

_MOST_PROCESSES = 4  # a login node is not ours alone
_FEW_JOBS = 200
_REPORT_S = 0.25


class Task(NamedTuple):
    workload: Workload
    settings: PlacementSettings
    cluster: Cluster
    most_wait_s: float = math.inf  # of the mean; a replay that passes it is given up


def replay_all(tasks: Sequence[Task], progress: Progress) -> list[Outcome | None]:
    """None for a replay that was given up."""
    for task in tasks:
        task.cluster.check(task.workload)
    sizes = [len(task.workload.jobs) for task in tasks]
    if sum(sizes) < _FEW_JOBS:
        return [_replay(task, lambda jobs: None) for task in tasks]
    context, parent = multiprocessing.get_context("fork"), os.getpid()
    ended = context.RawArray("q", len(tasks))

    def work(number: int, sender: Connection) -> None:
        def count(jobs: int) -> None:
            ended[number] += jobs
            if os.getppid() != parent:
                os._exit(1)

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()  # or collecting would copy all the pages that it shares with its parent
        sender.send(_replay(tasks[number], count))

    outcomes: list[Outcome | None] = [None] * len(tasks)
    waiting, width = list(range(len(tasks))), min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    while waiting or running:
        while waiting and len(running) < width:
            number, (receiver, sender) = waiting.pop(), context.Pipe(duplex=False)
            with sender:
                process = context.Process(target=work, args=(number, sender), daemon=True)
                process.start()
            running[receiver] = number, process
        ready = wait(list(running), _REPORT_S)
        for receiver in [each for each in running if each in ready]:
            number, done = running.pop(receiver)
            outcomes[number], ended[number] = _receive(receiver), sizes[number]
            done.join()
        progress(sum(ended), sum(sizes))
    return outcomes


def _replay(task: Task, on_finish: Callable[[int], object]) -> Outcome | None:
    try:
        return replay(task.workload, task.settings, task.cluster, on_finish, task.most_wait_s)
    except WaitTooLongError:
        return None


def _receive(receiver: Connection) -> Outcome | None:
    try:
        with receiver:
            outcome: Outcome | None = receiver.recv()
    except (EOFError, OSError) as error:
        raise ColoError(
            "a replay ended early, perhaps for want of memory; plan a shorter time, or fewer "
            "policies at once"
        ) from error
    return outcome
