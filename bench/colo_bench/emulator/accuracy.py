"""How far the emulated GPU is from pairs of jobs measured on real ones."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colo_bench.emulator import measured
from colo_bench.emulator.kernel_accuracy import held_out
from colo_bench.emulator.kernels import read_steps
from slurm_colo.model import ColoError
from slurm_colo.sandbox.emulator.device import INFERENCE_WIDTH, TRAINING_WIDTH, Device
from slurm_colo.sandbox.emulator.train import STEP_S

_REQUESTS = 200
_Point = tuple[str, float, float]  # the quantity, then its measured and emulated ratios to alone


class Accuracy(NamedTuple):
    """One quantity. Values are ratios to the job alone; errors are relative to the measurement."""

    quantity: str
    points: int
    measured_median: float
    emulated_median: float
    median_error_pct: float
    p90_error_pct: float
    worst_error_pct: float


def compare(folder: Path, kernels: Path | None = None) -> list[Accuracy]:
    groups = defaultdict(list)
    for quantity, *values in itertools.chain(
        _kace(folder), _tally(folder), _with_kernels(folder, kernels) if kernels else ()
    ):
        groups[quantity].append(values)
    results = []
    for quantity, rows in sorted(groups.items()):
        real, emulated = np.array(rows).T
        errors_pct = np.percentile(100 * abs(emulated / real - 1), [50, 90, 100])
        figures = (round(float(x), 3) for x in (np.median(real), np.median(emulated), *errors_pct))
        results.append(Accuracy(quantity, len(rows), *figures))
    return results


def _kace(folder: Path) -> Iterator[_Point]:
    fits = {name: fit_width(curve) for name, curve in measured.kace_curves(folder).items()}
    if not (runs := list(measured.kace_runs(folder))):
        raise ColoError(f"{folder}/kace-pairs.csv has no finished run; restore the published file")
    for run in runs:
        gpu = Device()
        for name, threads_pct in zip(run.names, run.threads_pct, strict=True):
            if name not in fits:
                raise ColoError(f"kace-solo.csv has no full curve for {name!r}; add it")
            gpu.launch(gpu.connect("mps", threads_pct), 1, fits[name].width)
        gpu.advance(1)
        caps = "split threads" if sum(run.threads_pct) <= 100 else "no caps"
        for job, role in enumerate(["training", "inference"]):
            real = run.throughputs[job] / fits[run.names[job]].throughput
            yield f"KACE, {caps}: {role} speed", real, gpu.clients[job].done_s


class Fit(NamedTuple):
    width: float
    throughput: float  # alone and uncapped


def fit_width(curve: dict[int, float]) -> Fit:
    """Describe a workload by its throughput alone at each thread percentage. No pair is used."""
    caps, throughputs = np.array(list(curve.items())).T
    widths = np.linspace(0, 1, 1001)[:, None]
    uncapped = np.log(throughputs * (1 - widths + widths * 100 / caps))  # flat at the right width
    best = uncapped.var(axis=1).argmin()
    return Fit(float(widths[best, 0]), float(np.exp(uncapped[best].mean())))


def _tally(folder: Path) -> Iterator[_Point]:
    if not (runs := list(measured.tally_runs(folder))):
        raise ColoError(f"{folder}/tally-pairs.csv has no pair; restore the published file")
    for run in runs:
        stretches, training = _serve_beside_training(run)
        name = f"Tally, {'MPS' if run.sharing == 'mps' else 'time slicing'}"
        yield f"{name}: mean latency", run.mean_ratio, float(np.mean(stretches))
        yield f"{name}: p99 latency", run.p99_ratio, float(np.percentile(stretches, 99))
        yield f"{name}: training speed", run.training_ratio, training


def _with_kernels(folder: Path, kernels: Path) -> Iterator[_Point]:
    pairs = [run for run in measured.tally_runs(folder) if run.sharing == "mps"]
    for each in held_out(pairs, list(read_steps(kernels).values())):
        yield "Tally, MPS, kernels: mean latency", each.run.mean_ratio, each.mean_ratio
        yield "Tally, MPS, kernels: p99 latency", each.run.p99_ratio, each.p99_ratio


def _serve_beside_training(run: measured.TallyRun) -> tuple[list[float], float]:
    """Each request's time on the GPU, and the trainer's speed, both against running alone.

    Tally's latencies leave queueing out: alone at half load, its p99 is within 2% of its mean.
    """
    gpu, chance = Device(), random.Random(0)
    trainer, model = gpu.connect("mps"), gpu.connect("mps" if run.sharing == "mps" else None)
    step_at_s = request_at_s = free_at_s = 0.0
    stretches: list[float] = []
    while len(stretches) < _REQUESTS:
        if gpu.now_s >= request_at_s:
            gpu.launch(model, run.service_s, INFERENCE_WIDTH, tag=gpu.now_s)
            request_at_s += chance.expovariate(run.load / run.service_s)
        if gpu.now_s >= step_at_s:
            if len(trainer.queue) < 2:  # as `colo emulate train` does by default
                gpu.launch(trainer, STEP_S, TRAINING_WIDTH)
            step_at_s += STEP_S / run.trainer_util
        for done in gpu.advance(min(step_at_s, request_at_s)):
            if done.client is model:
                stretches.append((done.time_s - max(done.tag, free_at_s)) / run.service_s)
                free_at_s = done.time_s
    return stretches, trainer.done_s / gpu.now_s / run.trainer_util
