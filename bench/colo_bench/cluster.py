"""A standing queue of ordinary and --colo jobs on one mixed node, against the same unshared."""

import itertools
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

from msgspec import Struct

from slurm_colo.plan.workload import Workload
from slurm_colo.sandbox.emulator.train import STEP_S
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox

GPUS, GPU_MIB = 8, 80 * 1024
KINDS = ("ordinary", "colo")
WARM_UP_S = 45  # the first jobs all start at once, and with no queue to pass

_WAITING = 6  # of each kind
_ALONE_S = 20, 40
_POLL_S = 1.0


class Tally(Struct):
    """Of one kind's jobs that ended within the measured time."""

    finished: float
    failed: float
    median_wait_s: float | None
    longest_wait_s: float | None
    median_run_s: float | None


class Run(Struct):
    """Each by kind. Unshared, the colo kind is the same jobs without the option."""

    unshared: dict[str, Tally]
    mixed: dict[str, Tally]

    def gain_pct(self) -> float | None:
        before, after = (
            sum(t.finished for t in arm.values()) for arm in (self.unshared, self.mixed)
        )
        return 100 * (after / before - 1) if before else None


class _Record(NamedTuple):
    kind: str
    state: str
    submit_s: int
    start_s: int
    end_s: int


def measure(workload: Workload, seeds: Sequence[int], seconds: float, slurm: str) -> list[Run]:
    """Two sandboxes for each seed, all at once, so that both arms see the same host."""
    arms = list(itertools.product(seeds, (False, True)))
    stop = threading.Event()
    with ExitStack() as stack:
        sandboxes = [
            stack.enter_context(temporary_sandbox(1, GPUS, slurm=slurm, mixed=True, hurried=False))
            for _ in arms
        ]
        threads = stack.enter_context(ThreadPoolExecutor(len(arms)))
        stack.callback(stop.set)
        futures = [
            threads.submit(_feed, sandbox, workload, seed, sharing, seconds, stop)
            for sandbox, (seed, sharing) in zip(sandboxes, arms, strict=True)
        ]
        wait(futures, return_when=FIRST_EXCEPTION)
        stop.set()
        tallies = [future.result() for future in futures]
    return [Run(*pair) for pair in zip(tallies[::2], tallies[1::2], strict=True)]


def median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def medians(tallies: Sequence[Tally]) -> Tally:
    columns = {name: [getattr(t, name) for t in tallies] for name in Tally.__struct_fields__}
    finished, failed, *times_s = map(median, columns.values())
    return Tally(finished or 0, failed or 0, *times_s)


def _jobs(workload: Workload, kind: str, seed: int, sharing: bool) -> Iterator[list[str]]:
    """Options for sbatch. A seed gives the same jobs whether or not they share."""
    draw = random.Random(f"{kind} {seed}")
    while True:
        job, alone_s = draw.choice(workload.jobs), draw.uniform(*_ALONE_S)
        util_pct = max(1, round(100 * float(job.trace.load.mean())))
        memory = f"{job.request.options.mem_mib or GPU_MIB}M"
        steps = round(alone_s * util_pct / 100 / STEP_S)
        colo = ["--colo", f"--colo-util={util_pct}", f"--colo-mem={memory}"]
        yield [
            *(colo if sharing and kind == "colo" else []),
            *(f"--job-name={kind}", "--gres=gpu:a100:1", "--time=2"),
            f"--wrap=exec colo emulate train --util {util_pct} --mem {memory} --steps {steps}",
        ]


def _feed(
    sandbox: Sandbox,
    workload: Workload,
    seed: int,
    sharing: bool,
    seconds: float,
    stop: threading.Event,
) -> dict[str, Tally]:
    jobs = {kind: _jobs(workload, kind, seed, sharing) for kind in KINDS}
    # Not the wrapper: it waits for each decision, and on a busy host the queue would run dry.
    sbatch = sandbox.own_sbatch()
    from_s = time.time() + WARM_UP_S
    while time.time() < from_s + seconds and not stop.wait(_POLL_S):
        waiting = Counter(record.kind for record in _records(sandbox, "PENDING"))
        for place, kind in itertools.product(range(_WAITING), KINDS):
            if place >= waiting[kind]:
                sandbox.must_run(sbatch, *next(jobs[kind]))
    ended = _records(sandbox, "COMPLETED,FAILED,TIMEOUT")
    measured = [record for record in ended if from_s <= record.end_s < from_s + seconds]
    return {kind: _tally([r for r in measured if r.kind == kind]) for kind in KINDS}


def _records(sandbox: Sandbox, states: str) -> list[_Record]:
    squeue = "squeue", "--noheader", f"--states={states}", "--format=%j %T %V %S %e"
    listing = sandbox.must_run("env", "SLURM_TIME_FORMAT=%s", *squeue).stdout
    return [
        _Record(kind, state, *(int(text) if text.isdecimal() else 0 for text in times))
        for kind, state, *times in map(str.split, listing.splitlines())
    ]


def _tally(ended: Sequence[_Record]) -> Tally:
    finished = [record for record in ended if record.state == "COMPLETED"]
    waits_s = [record.start_s - record.submit_s for record in finished]
    return Tally(
        len(finished),
        len(ended) - len(finished),
        median(waits_s),
        max(waits_s, default=None),
        median([record.end_s - record.start_s for record in finished]),
    )
