"""Plays a shortened day of a workload on real Slurm, to see how well the replay predicts it."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from colo_bench.chaos import view as chaos_view
from slurm_colo.config import Settings, parse_settings
from slurm_colo.model import ColoError
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.engine import replay
from slurm_colo.plan.workload import Job, Trace, Workload
from slurm_colo.sandbox.emulator.device import MEMORY_MIB
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox
from slurm_colo.sandbox.site import Site

NODE_GPUS = 4
_DAY_S, _LONGEST_S = 86400, 6 * 3600
_STEP_S = 1.0  # what a step of the workload takes
_WINDOW_STEP_S = 240  # of the day in each second, so that a whole day takes six minutes
_REQUEUE_DELAY_S = 5  # the least that Slurm allows
_LOOK_S = 1.0


@dataclass(frozen=True)
class Score:
    gpu_s: float  # for which GPUs had a job
    wait_s: float  # the mean of all of a job's time in the queue
    took_s: float  # until the last job ended
    restarted: int
    failed: int
    swapped: int  # jobs that were swapped out at any time


class _DaySite(Site):
    def amend(self, ports: Iterator[int]) -> None:
        conf = self.root / "etc/slurm.conf"
        text = re.sub("AuthInfo=.*", rf"\g<0>,cred_expire={_REQUEUE_DELAY_S}", conf.read_text())
        conf.write_text(re.sub("MinJobAge=.*", "MinJobAge=30", text))  # each look lists every job


def shorten(workload: Workload, day: int) -> Workload:
    """That day's jobs of one node, each cut at six hours, with a step in a second."""
    first_s = workload.jobs[0].request.submit_s + (day - 1) * _DAY_S
    steps = round(_LONGEST_S / workload.step_s)
    jobs: list[Job] = []
    for job in workload.jobs:
        request, trace = job.request, job.trace
        shares = request.gpus <= (1 if request.interactive else NODE_GPUS)
        if shares and 0 <= request.submit_s - first_s < _DAY_S:
            submit_s = math.ceil((request.submit_s - first_s) / workload.step_s) * _STEP_S
            cut = Trace(trace.load[:steps], job.memory_mib(MEMORY_MIB)[:steps])
            jobs.append(Job(replace(request, job_id=str(len(jobs)), submit_s=submit_s), cut))
    if not jobs:
        raise ColoError(f"the workload has no job on day {day}; choose another --day")
    return Workload(_STEP_S, jobs, [], workload.names_arguments)


def window(workload: Workload, day: int) -> Workload:
    """All that jobs of one GPU did on that day, with four minutes in a second.

    Idle servers last for days, so those that began earlier are submitted as the day begins.
    """
    first_s = workload.jobs[0].request.submit_s + (day - 1) * _DAY_S
    merged, steps = math.ceil(_WINDOW_STEP_S / workload.step_s), round(_DAY_S / workload.step_s)
    jobs: list[Job] = []
    for job in workload.jobs:
        begins = math.ceil((job.request.submit_s - first_s) / workload.step_s)
        part = slice(max(-begins, 0), max(steps - begins, 0))
        load, sizes_mib = job.trace.load[part], job.memory_mib(MEMORY_MIB)[part]
        if job.request.gpus == 1 and load.size:
            at = np.arange(0, load.size, merged)
            means = np.add.reduceat(load, at) / np.diff(at, append=load.size)
            submit_s = max(begins, 0) // merged * _STEP_S
            request = replace(job.request, job_id=str(len(jobs)), submit_s=submit_s)
            jobs.append(Job(request, Trace(means, np.maximum.reduceat(sizes_mib, at))))
    if not jobs:
        raise ColoError(f"the workload has no job of one GPU on day {day}; choose another --day")
    return Workload(_STEP_S, jobs, [], workload.names_arguments)


def day_of_most_gain(workload: Workload, nodes: int, settings: Settings) -> int:
    """That on which swapping saves the largest share of the GPUs' time, by the replay."""
    first_s = workload.jobs[0].request.submit_s
    days = {
        int((job.request.submit_s - first_s) // _DAY_S) + 1
        for job in workload.jobs
        if job.request.gpus == 1
    }

    def share_left(day: int) -> float:
        jobs = window(workload, day)
        unswapped = predict(jobs, nodes, settings, swap=False)
        return predict(jobs, nodes, settings).gpu_s / unswapped.gpu_s

    return min(sorted(days), key=share_left, default=1)


@contextmanager
def day_sandbox(nodes: int, slurm: str | None, swap_mib: int) -> Iterator[tuple[Sandbox, Settings]]:
    with temporary_sandbox(
        nodes, NODE_GPUS, slurm=slurm, site=_DaySite, swap_mib=swap_mib
    ) as sandbox:
        path = sandbox.folder / "etc/colo.toml"
        yield sandbox, parse_settings(path.read_text(), path)


def predict(workload: Workload, nodes: int, settings: Settings, *, swap: bool = True) -> Score:
    """On a site that swaps no job is restartable, and elsewhere every batch job is."""
    watcher = settings.watcher
    cluster = Cluster(
        MEMORY_MIB,
        nodes * NODE_GPUS,
        node_gpus=NODE_GPUS,
        memory="learned",
        fairness=settings.fairness,
        control=settings.control,
        history=settings.history,
        requeue_pct=0 if watcher.swap_mib else 100,
        preload=watcher.preload,
        swap_mib=watcher.swap_mib * swap,
        swap_after_s=watcher.swap_after_s,
        requeue_delay_s=_REQUEUE_DELAY_S,
    )
    outcome = replay(workload, settings.placement, cluster)
    counts = (int(each.sum()) for each in (outcome.restarted, outcome.failed, outcome.swapped))
    times_s = float(outcome.wait_s.mean()), float(outcome.times_s[-1])
    return Score(3600 * outcome.gpu_hours, *times_s, *counts)


def play(workload: Workload, sandbox: Sandbox, *, requeue: bool) -> Score:
    """It is measured by what Slurm lists, once a second."""
    (sandbox.folder / "work").mkdir()
    sbatch = [sandbox.own_sbatch(), *["--requeue"] * requeue]
    coming, submitters = deque(workload.jobs), []
    gpu_s = waited_s = 0.0
    restarted: set[str] = set()
    failed: set[str] = set()
    began_s = looked_s = time.monotonic()

    def ask(*argv: str) -> str:
        return sandbox.run("env", "SLURM_TIME_FORMAT=%s", *argv).stdout

    while True:
        while coming and began_s + coming[0].request.submit_s <= time.monotonic():
            submitters.append(_submit(coming.popleft(), sandbox, sbatch))
        time.sleep(max(looked_s + _LOOK_S - time.monotonic(), 0))
        jobs = chaos_view.jobs(ask)
        passed_s, looked_s = time.monotonic() - looked_s, time.monotonic()
        used = {gpu for job in jobs.values() if job.holds for gpu in job.shards}
        gpu_s += passed_s * len(used)
        waited_s += passed_s * sum(job.state == "PENDING" for job in jobs.values())
        for job_id, job in jobs.items():
            restarted |= {job_id} if job.requeued_s else set()
            failed = failed | {job_id} if job.state == "FAILED" else failed - {job_id}
        submitters = [each for each in submitters if each.poll() is None]
        if not (coming or submitters) and all(job.ended for job in jobs.values()):
            logs = (path.read_bytes() for path in sandbox.folder.glob("work/*.out"))
            swapped = sum(b"swapping GPU memory out" in log for log in logs)
            times_s = waited_s / len(workload.jobs), looked_s - began_s
            return Score(gpu_s, *times_s, len(restarted), len(failed), swapped)


def _submit(job: Job, sandbox: Sandbox, sbatch: list[str]) -> subprocess.Popen[bytes]:
    """With nothing declared. The trace comes by the environment, which the toolkit cannot see."""
    request, work = job.request, sandbox.folder / "work"
    trace = work / f"{request.job_id}.json"
    # A workload gives 1 MiB to a job that never opens its GPU.
    sizes_mib = [round(size) * (size > 1) for size in job.memory_mib(MEMORY_MIB).tolist()]
    trace.write_text(json.dumps([_STEP_S, job.trace.load.tolist(), sizes_mib]))
    script = work / f"{request.program.name.encode().hex()}.sh"
    if not script.exists():
        player = f"{shlex.quote(sys.executable)} -m colo_bench.emulator.play"
        script.write_text(f'#!/bin/sh\nexec {player} "$TRACE"\n')
        script.chmod(0o755)
    options = ["--colo", "-pcolo", f"--gres=gpu:{request.gpus}", "--mem=1G", f"--chdir={work}"]
    options.append(f"--output={request.job_id}.out")
    argv = [*(["srun"] if request.interactive else sbatch), *options, str(script)]
    return subprocess.Popen(
        sandbox.command(*argv, "--config", request.program.arguments),
        env=os.environ | {"TRACE": str(trace)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
