"""`colo plan`."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import get_args

import click
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from slurm_colo import config
from slurm_colo.cli.accounting import read_jobs, series_option
from slurm_colo.cli.columns import format_table
from slurm_colo.cli.common import size_mib
from slurm_colo.config import PlacementSettings, Settings
from slurm_colo.history.export import is_export, read_export
from slurm_colo.history.importers.source import Source
from slurm_colo.history.remote import fetch_runs
from slurm_colo.model import ColoError, printable
from slurm_colo.plan.cluster import POLICIES, Cluster, Memory
from slurm_colo.plan.engine import replay
from slurm_colo.plan.folder import find_files, read_folder
from slurm_colo.plan.order_figures import Orders
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.plan import Plan
from slurm_colo.plan.recorded import from_accounting, from_runs
from slurm_colo.plan.report import render
from slurm_colo.plan.sizing import Sizing, size
from slurm_colo.plan.workload import MOST_JOB_GPUS, Workload
from slurm_colo.slurm import sacct

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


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
@click.option("--gpu-mem", type=size_mib, default="80G", metavar="SIZE", help="Memory of each GPU.")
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
    type=click.FloatRange(0, 100),
    default=0,
    metavar="N",
    help="The share of batch jobs that have --requeue, and so may lend and borrow. By default 0.",
)
@click.option(
    "--gpu-price", type=float, metavar="AMOUNT", help="Price of one GPU, for capital cost."
)
@click.option("--report", type=_OUTPUT, help="Write one HTML page with plots.")
@click.option("--placements", type=_OUTPUT, help="Write job_id,gpu,start_s for the one --policy.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    source: Path | None,
    since: datetime | None,
    series: Sequence[Path],
    gpu_mem: int,
    policies: Sequence[str],
    gpus: int | None,
    node_gpus: int | None,
    memory: Memory | None,
    requeue_pct: float,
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
    settings, caveat = _site_settings(), None
    if lines := sacct.ask(since) if since else _sacct_lines(source):
        runs, caveat = read_jobs(lines, series)
        workload = from_accounting(runs, gpu_mem)
    elif series:
        raise click.UsageError("--series goes with --sacct, or with sacct's output")
    else:
        workload = _read(source, gpu_mem)
    cluster = Cluster(
        gpu_mem,
        gpus,
        node_gpus=node_gpus,
        memory=memory or ("learned" if workload.names_arguments else "declared"),
        fairness=replace(settings.fairness, order="priority"),
        control=settings.control,
        history=settings.history,
        lend=settings.slurm.lend,
        requeue_pct=requeue_pct,
    )
    outcomes = _replay_all(workload, cluster, settings.placement, policies)
    lead = settings.placement.policy if settings.placement.policy in policies else policies[-1]
    orders = sizing = None
    if gpus:
        orders = _compare_orders(workload, cluster, settings, lead, outcomes[lead])
        sizing = _size(workload, cluster, settings.placement, lead, outcomes)
    name = source.resolve().name if source else "sacct" if since else "the site's history"
    plan = Plan(name, workload, cluster, outcomes, gpu_price, orders, sizing)

    if as_json:
        click.echo(json.dumps(plan.as_json() | {"caveat": caveat}, indent=2))
    else:
        parts = plan.subject, plan.finding, caveat, *map(format_table, plan.tables())
        click.echo("\n\n".join(filter(None, parts)))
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
    return Settings(config.SlurmSettings(lend=True))


def _sacct_lines(path: Path | None) -> list[str] | None:
    if not path or path.is_dir() or is_export(path):
        return None
    try:
        source = Source.load(path)
    except ColoError as error:
        raise ColoError(printable(f"{path}: {error}")) from error
    return list(source.lines()) if sacct.recognizes(source.head) else None


def _read(source: Path | None, gpu_mem_mib: int) -> Workload:
    if source is None:
        try:
            runs = fetch_runs(config.load_settings(), all_users=True)
        except ColoError as error:
            raise ColoError(
                f"{error}. To plan without a cluster, name a workload folder, or give --sacct DATE"
            ) from error
        return from_runs(runs, gpu_mem_mib)
    if source.is_dir():
        return read_folder(source, gpu_mem_mib)
    if not is_export(source):
        raise ColoError(
            f"{source} is not a history export, or sacct's output with JobID and TRESUsageInAve; "
            "name one, or the folder that holds jobs.csv"
        )
    return from_runs(list(read_export(source)), gpu_mem_mib)


def _replay_all(
    workload: Workload, cluster: Cluster, site: PlacementSettings, policies: Sequence[str]
) -> dict[str, Outcome]:
    console = Console(stderr=True)
    outcomes: dict[str, Outcome] = {}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(workload.jobs) * len(policies))
        for policy in policies:
            progress.update(task, description=f"Replaying {policy}")
            settings = replace(site, policy=policy)
            outcomes[policy] = replay(workload, settings, cluster, partial(progress.advance, task))
    return outcomes


def _compare_orders(
    workload: Workload, cluster: Cluster, site: Settings, policy: str, by_priority: Outcome
) -> Orders:
    fair = dataclasses.replace(cluster, fairness=replace(site.fairness, order="finish-time-fair"))
    outcome = _replay_all(workload, fair, site.placement, [policy])[policy]
    return Orders(policy, {"priority": by_priority, fair.fairness.order: outcome})


def _size(
    workload: Workload,
    cluster: Cluster,
    site: PlacementSettings,
    policy: str,
    outcomes: dict[str, Outcome],
) -> Sizing | None:
    def under(name: str, tried: Cluster) -> Outcome:
        return _replay_all(workload, tried, site, [name])[name]

    if policy == "exclusive":
        return None
    unshared = outcomes.get("exclusive") or under("exclusive", cluster)
    return size(workload, cluster, policy, unshared, outcomes[policy], partial(under, policy))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ColoError(f"cannot write {path} ({error.strerror}); name another file") from error
    click.echo(f"Wrote {printable(str(path))}", err=True)
