"""`colo bench slo`."""

import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource
from rich.console import Console
from rich.table import Table

from colo_bench.slo import paper, plot, sweep
from colo_bench.slo.compare import Bench, Platform
from slurm_colo.admin.selftest.load import poisson
from slurm_colo.cli.common import Command, parameter
from slurm_colo.model import ColoError, Slo
from slurm_colo.plan.serving import Trainer, read_arrivals
from slurm_colo.plan.serving.arrivals import window

_LABELS = {"emulator": "emulated", "cpu": "CPU stand-in", "pytorch": "CPU stand-in, PyTorch"}
_ONLY_OPTIONS = {"sweep": {"requests", "seed"}, "paper": {"plot_path"}}


@parameter
def _slo(text: str) -> Slo:
    slo = Slo.parse(text)
    if slo.signal != "latency":
        raise ColoError("this server sends no tokens; give an SLO such as p99:200ms")
    return slo


class _Range(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


@click.command("slo", cls=Command, context_settings={"show_default": True})
@click.argument("experiment", type=click.Choice(["compare", "sweep", "paper"]), default="compare")
@click.option(
    "--on",
    "platform",
    type=click.Choice(list(_LABELS)),
    default="emulator",
    help="The emulated GPU in virtual time, or real processes on one core.",
)
@click.option(
    "--arrivals",
    type=click.Path(path_type=Path),
    help="A CSV of request times; --seed picks the window.",
)
@click.option("--load", type=_Range(0.1, 99), default=30, help="Percent, for Poisson arrivals.")
@click.option("--seconds", type=click.IntRange(1, 86400), default=120, help="Of each run.")
@click.option("--service-ms", type=_Range(1, 60000), default=40, help="Of a request alone.")
@click.option("--slo", type=_slo, metavar="SLO", help="Such as p95:200ms or mean:80ms.")
@click.option(
    "--slo-factor",
    type=_Range(0.1, 1000),
    default=1.5,
    help="Without --slo: p99 at this many times alone.",
)
@click.option(
    "--queue-ms",
    type=_Range(0, 10000),
    default=20,
    help="Work that the emulated trainer keeps queued.",
)
@click.option("--cross-user", is_flag=True, help="Emulate two users, whose kernels take turns.")
@click.option(
    "--requests", type=click.IntRange(100, 10**6), default=10000, help="In each case of the sweep."
)
@click.option("--seed", type=int, default=1, help="For the arrivals.")
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the runs over time, as .png, .svg or .pdf.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    experiment: str, requests: int, seed: int, plot_path: Path | None, as_json: bool, **options: Any
) -> None:
    """Compare ways to hold a latency SLO beside training.

    \b
    compare  alone, no control, a thread split, gpucolo and auto (the default)
    sweep    auto against the best fixed setting in 40 emulated cases; slow
    paper    GPUColo's burst and SLO-sweep experiments, emulated
    """
    _refuse_unused(experiment, options["platform"])
    if plot_path:
        plot.check(plot_path)
    if experiment == "sweep":
        _sweep(requests, seed, as_json)
    elif experiment == "paper":
        _paper(plot_path, as_json)
    else:
        _compare(seed, plot_path, as_json, **options)


def _refuse_unused(experiment: str, platform: Platform) -> None:
    ctx = click.get_current_context()
    given = {
        p.name: p.opts[0]
        for p in ctx.command.params
        if p.name and ctx.get_parameter_source(p.name) is ParameterSource.COMMANDLINE
    }
    if experiment in _ONLY_OPTIONS:
        unused = given.keys() - _ONLY_OPTIONS[experiment] - {"experiment", "as_json"}
    else:
        unused = {"requests"}
        unused |= {"queue_ms", "cross_user"} if platform != "emulator" else set()
        unused |= {"load"} if "arrivals" in given else set()
        unused |= {"slo_factor"} if "slo" in given else set()
    if names := [flag for name, flag in given.items() if name in unused]:
        raise ColoError(f"{', '.join(names)} would have no effect on this run; leave it out")


def _compare(
    seed: int,
    plot_path: Path | None,
    as_json: bool,
    *,
    platform: Platform,
    arrivals: Path | None,
    load: float,
    seconds: int,
    service_ms: float,
    slo: Slo | None,
    slo_factor: float,
    queue_ms: float,
    cross_user: bool,
) -> None:
    start_s, arrivals_s = 0.0, poisson(10 * load / service_ms, seconds, seed)
    if arrivals:
        start_s, arrivals_s = window(read_arrivals(arrivals), seconds, seed)
    if not arrivals_s:
        raise ColoError(f"no request arrives in {seconds} s; raise --seconds or --load")
    trainer = Trainer(queue_ms=queue_ms, can_restart=True, user=int(cross_user))
    bench = Bench(platform, arrivals_s, seconds, service_ms, trainer)
    if platform != "emulator":
        click.echo(f"colo: five runs of {seconds} s each; keep the machine quiet", err=True)
    runs = {"alone": bench.alone()}
    slo = slo or Slo(round(slo_factor * runs["alone"].latency_ms(99), 1), 99)
    runs.update(bench.contenders(slo))
    rows = [bench.row(name, outcome, slo) for name, outcome in runs.items()]
    title = f"{_LABELS[platform]}: {len(arrivals_s)} requests, {bench.load:.0%} load, SLO {slo}"
    if as_json:
        _print_json(platform, slo=str(slo), requests=len(arrivals_s), start_s=start_s, runs=rows)
    else:
        _print_table(
            title,
            ["control", "mean ms", "SLO's ms", "late %", "met", "training %", "of idle %"],
            (
                [
                    r.control,
                    r.mean_ms,
                    r.latency_ms,
                    r.late_pct,
                    r.met,
                    r.training_pct,
                    r.idle_time_pct,
                ]
                for r in rows
            ),
        )
    if plot_path:
        plot.draw(plot_path, title, slo, runs)


def _sweep(requests: int, seed: int, as_json: bool) -> None:
    with click.progressbar(sweep.CASES, file=sys.stderr, hidden=not sys.stderr.isatty()) as cases:
        rows = [sweep.run_case(case, requests, seed) for case in cases]
    if as_json:
        _print_json("emulator", cases=rows)
        return
    _print_table(
        "emulated: auto under an SLO of p99 at 1.5 × alone",
        ["case", "best fixed setting", "SLO ms", "p99 ms", "verdict", "training %", "of fixed %"],
        (
            [str(r.case), r.fixed, r.target_ms, r.p99_ms, r.verdict, r.training_pct, r.of_fixed_pct]
            for r in rows
        ),
    )


def _paper(plot_path: Path | None, as_json: bool) -> None:
    figures, runs = paper.reproduce()
    if as_json:
        _print_json("emulator", figures=figures)
    else:
        rows = (msgspec.structs.astuple(figure) for figure in figures)
        _print_table("GPUColo's experiments", ["figure", "paper, RTX 3090", "emulated"], rows)
    if plot_path:
        plot.draw(plot_path, "emulated: GPUColo's burst", paper.BURST_SLO, runs)


def _print_json(platform: Platform, **body: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode({"on": platform, **body})))


def _print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1f}"
    return "-" if value is None else str(value)
