"""`colo plan`."""

import gc
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import get_args

import click
import rich.progress
from msgspec.structs import replace
from rich.console import Console

from slurm_colo import config
from slurm_colo.cli.accounting import read_jobs, series_option
from slurm_colo.cli.columns import format_table
from slurm_colo.cli.common import json_option, parameter
from slurm_colo.config import Settings
from slurm_colo.history.export import is_export, read_export
from slurm_colo.history.remote import fetch_runs
from slurm_colo.model import ColoError, Run, parse_size_mib, printable
from slurm_colo.plan.cluster import POLICIES, Cluster, Memory
from slurm_colo.plan.folder import find_files, read_folder
from slurm_colo.plan.parts import ANY_MODEL, Part, split
from slurm_colo.plan.recorded import from_accounting, from_runs
from slurm_colo.plan.replays import Progress
from slurm_colo.plan.report import render
from slurm_colo.plan.study import study
from slurm_colo.plan.workload import MOST_JOB_GPUS
from slurm_colo.slurm import sacct_rows
from slurm_colo.tables.text import READ_ERRORS, open_text

_FOLDER_GPU_MIB = 80 * 1024
_HEAD_LINES = 300
_LOG_EVERY_S = 60
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@parameter
def _model_size(text: str) -> tuple[str, int]:
    model, _, size = text.rpartition("=")
    return model, parse_size_mib(size)


@parameter
def _swap_size(text: str) -> int:
    return 0 if text == "0" else parse_size_mib(text)


@click.command("plan")
@click.argument(
    "source", metavar="[WORKLOAD]", required=False, type=click.Path(exists=True, path_type=Path)
)
@click.option(
    "--sacct",
    "since",
    type=click.DateTime(),
    metavar="DATE",
    help="Replay the GPU jobs that sacct lists since then, such as 2026-01-31.",
)
@series_option
@click.option(
    "--gpu-mem",
    type=_model_size,
    multiple=True,
    metavar="[MODEL=]SIZE",
    help="Memory of each GPU, or of one model's. May be repeated. By default 80G for a folder, and "
    "otherwise the smallest usual size that holds the jobs.",
)
@click.option("--gpu-model", metavar="NAME", help="Plan only the jobs that ran on this model.")
@click.option(
    "--policy",
    "policies",
    type=click.Choice(POLICIES),
    multiple=True,
    help="Replay this policy, not all. May be repeated.",
)
@click.option(
    "--gpus",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="The GPUs that you have. Reports waiting, and how few would give the same wait.",
)
@click.option(
    "--node-gpus",
    type=click.IntRange(1, MOST_JOB_GPUS),
    metavar="N",
    help="GPUs in a node. A larger job spans nodes.",
)
@click.option(
    "--memory",
    type=click.Choice(get_args(Memory)),
    help="Whether policies must learn each job's memory, or are told its true peak. "
    "Learned, unless WORKLOAD is a folder without an args column.",
)
@click.option(
    "--requeue-pct",
    type=click.IntRange(0, 100),
    default=0,
    metavar="N",
    help="The share of batch jobs that have --requeue, and so may lend and borrow. By default 0.",
)
@click.option(
    "--swap",
    "swap_mib",
    type=_swap_size,
    metavar="SIZE",
    help="Swap to this much host memory for each GPU, such as 80G. It implies the preload.",
)
@click.option(
    "--gpu-price", type=float, metavar="AMOUNT", help="Price of one GPU, for capital cost."
)
@click.option("--report", type=_OUTPUT, help="Write one HTML page with plots.")
@click.option("--placements", type=_OUTPUT, help="Write job_id,gpu,start_s for the one --policy.")
@json_option
def command(
    source: Path | None,
    since: datetime | None,
    series: Sequence[Path],
    gpu_mem: Sequence[tuple[str, int]],
    gpu_model: str | None,
    policies: Sequence[str],
    gpus: int | None,
    node_gpus: int | None,
    memory: Memory | None,
    requeue_pct: float,
    swap_mib: int | None,
    gpu_price: float | None,
    report: Path | None,
    placements: Path | None,
    as_json: bool,
) -> None:
    """Say how many GPUs a workload needs under each placement policy.

    WORKLOAD is a folder with jobs.csv and runs.csv, a file from `colo history export`, or the
    output of sacct. Without it or --sacct, the site's own recorded history is replayed.
    """
    policies = [name for name in POLICIES if name in policies or not policies]
    if placements and len(policies) != 1:
        raise ColoError("--placements is for one policy; name it, as in --policy joint")
    if gpu_price is not None and not 0 <= gpu_price < math.inf:
        raise ColoError(f"--gpu-price is {gpu_price:g}; write an amount such as 25000")
    for path in filter(None, (report, placements)):
        _check_output(path, source)

    if source and since:
        raise click.UsageError("give WORKLOAD or --sacct, not both")
    gc.set_threshold(100_000)  # a plan makes millions of objects, and few cycles
    settings = _site_settings()
    parts, note = _read(source, since, series, dict(gpu_mem), gpu_model, gpus)
    cluster = Cluster(
        parts[0].gpu_mem_mib,
        gpus,
        node_gpus=node_gpus,
        memory=memory or ("learned" if parts[0].workload.names_arguments else "declared"),
        fairness=replace(settings.fairness, order="priority"),
        control=settings.control,
        history=settings.history,
        access=settings.access,
        lend=settings.slurm.lend,
        requeue_pct=requeue_pct,
        preload=settings.watcher.preload or bool(swap_mib),
        swap_mib=swap_mib or 0,
        swap_after_s=settings.watcher.swap_after_s,
    )
    with _progress() as progress:
        plan = study(parts, cluster, settings, policies, progress)
    plan.source = source.resolve().name if source else "sacct" if since else "the site's history"
    plan.gpu_price, plan.note = gpu_price, note

    if as_json:
        click.echo(json.dumps(plan.as_json(), indent=2))
    else:
        said = plan.subject, plan.range_finding, plan.finding, plan.caveat
        click.echo("\n\n".join(filter(None, (*said, *map(format_table, plan.tables())))))
    if placements:
        _write(placements, plan.placements_csv(policies[0]))
    if report:
        _write(report, render(plan, settings.placement.policy))


def _check_output(path: Path, source: Path | None) -> None:
    if not (path.exists() or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        raise ColoError(f"cannot write {path}; name a file in a folder that you can write to")
    if source and path.exists():
        inputs = filter(None, find_files(source)) if source.is_dir() else [source]
        if any(map(path.samefile, inputs)):
            raise ColoError(f"writing {path} would overwrite the workload; name another file")


def _site_settings() -> Settings:
    """Planning needs no cluster, so where there is none the defaults serve."""
    if os.environ.get("COLO_CONFIG") or config.DEFAULT_PATH.exists():
        return config.load_settings()
    return Settings()


def _read(
    source: Path | None,
    since: datetime | None,
    series: Sequence[Path],
    sizes_mib: Mapping[str, int],
    model: str | None,
    gpus: int | None,
) -> tuple[list[Part], str | None]:
    """The jobs by model of GPU, and a note on their quality."""
    lines = sacct_rows.ask(since) if since else None
    if source and not (source.is_dir() or is_export(source)):
        lines = _sacct_lines(source)
    if lines:
        jobs, note = read_jobs(lines, series)
        make = partial(from_accounting, gpus=gpus, origin_s=_first_s(job.run for job in jobs))
        return split(((job.gpu_type, job.run) for job in jobs), sizes_mib, model, make), note
    if series:
        raise click.UsageError("--series goes with --sacct, or with sacct's output")
    if source and source.is_dir():
        if model or sizes_mib.keys() - {ANY_MODEL}:
            raise click.UsageError("a workload folder names no GPU model; give --gpu-mem SIZE")
        size_mib = sizes_mib.get(ANY_MODEL, _FOLDER_GPU_MIB)
        return [Part(ANY_MODEL, read_folder(source, size_mib), size_mib)], None
    runs = list(read_export(source)) if source else _site_history()
    recorded = [(run.key.gpu_model, run) for run in runs if run.source == "watcher"]
    first_s = min((run.started_s for _, run in recorded), default=0)
    imported = [run for run in runs if run.source == "import"]
    make = partial(from_runs, gpus=gpus, origin_s=first_s)
    return split(recorded, sizes_mib, model, make, imported), None


def _first_s(runs: Iterable[Run]) -> float:
    return min((run.started_s for run in runs if run.started_s), default=0)


def _sacct_lines(path: Path) -> Iterator[str]:
    try:
        with open_text(path) as lines:
            if not sacct_rows.recognizes(head := list(islice(lines, _HEAD_LINES))):
                raise ColoError(
                    "it is not a history export, or sacct's output with JobID and "
                    "TRESUsageInAve; name one, or the folder that holds jobs.csv"
                )
            yield from chain(head, lines)
    except (*READ_ERRORS, UnicodeError) as error:
        raise ColoError(printable(f"cannot read {path} ({error}); check the file")) from error
    except ColoError as error:
        raise ColoError(printable(f"{path}: {error}")) from error


def _site_history() -> list[Run]:
    try:
        return fetch_runs(config.load_settings(), all_users=True)
    except ColoError as error:
        raise ColoError(
            f"{error}. To plan without a cluster, name a workload folder, or give --sacct DATE"
        ) from error


@contextmanager
def _progress() -> Iterator[Progress]:
    """A bar with the time left, or in a log a line each minute."""
    console, logged_s = Console(stderr=True), time.monotonic()
    shown = console.is_terminal
    with rich.progress.Progress(
        console=console, transient=True, disable=not shown, auto_refresh=False
    ) as bar:
        task = bar.add_task("Replaying")

        def show(ended: int, jobs: int) -> None:
            nonlocal logged_s
            if ended < bar.tasks[task].completed or jobs != bar.tasks[task].total:
                bar.reset(task, total=jobs)  # another round of replays
            bar.update(task, completed=ended, refresh=True)
            left_s = bar.tasks[task].time_remaining
            if not shown and left_s and time.monotonic() > logged_s + _LOG_EVERY_S:
                logged_s = time.monotonic()
                left = timedelta(seconds=round(left_s))
                click.echo(f"colo: {ended / jobs:.0%} replayed, about {left} left", err=True)

        yield show


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ColoError(f"cannot write {path} ({error.strerror}); name another file") from error
    click.echo(f"Wrote {printable(str(path))}", err=True)
