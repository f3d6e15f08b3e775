"""`colo bench preload`."""

import json
from pathlib import Path
from typing import Any

import click

from colo_bench.emulator.kernels import generated_step, read_steps, runs
from colo_bench.preload import serving
from colo_bench.preload.queueing import Bench
from slurm_colo.model import printable

_TITLES = {
    "queue": "Work queued (p99) and cost to a trainer: the real library, emulated in virtual time",
    "launch": "Added to a launch with the gate open: real CPU time",
    "server": "A 40 ms server with an SLO of 1.1 × alone, beside 500 ms queued: emulated",
    "sweep": "The cases of `colo bench slo sweep` under auto: emulated",
}


@click.command("preload")
@click.argument("parts", nargs=-1, type=click.Choice(list(_TITLES)))
@click.option(
    "--kernels",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of Orion's kernel traces; by default kernels are generated.",
)
@click.option("--requests", type=click.IntRange(100, 10**6), default=10000, help="In each case.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(parts: tuple[str, ...], kernels: Path | None, requests: int, as_json: bool) -> None:
    """Compare the preload's gate with SIGSTOP. All parts run unless some are named."""
    steps = read_steps(kernels) if kernels else {"generated": generated_step(seed=1)}
    results: dict[str, list[dict[str, Any]]] = {}
    bench = Bench()
    with bench:
        queues = bench.queueing(steps)
        gating = serving.Gating(
            max(row.gate_queued_ms for row in queues),
            max(row.idle_slo_cost_pct for row in queues),
            [run for step in steps.values() for run in runs(step)],
        )
        for part in parts or _TITLES:
            if part == "launch":
                results[part] = [
                    {"beside": "no SLO", "added_us": bench.added_us("no SLO")},
                    {"beside": "an idle SLO", "added_us": bench.added_us("idle SLO")},
                ]
            elif part == "queue":
                results[part] = [row._asdict() for row in queues]
            else:
                run = serving.tight_slo if part == "server" else serving.sweep_verdicts
                results[part] = [row._asdict() for row in run(gating, requests)]
            if not as_json:
                _show(_TITLES[part], results[part])
    if as_json:
        click.echo(json.dumps(results, indent=2))


def _show(title: str, rows: list[dict[str, Any]]) -> None:
    cells = [list(rows[0]), *([_text(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    click.echo("\n".join([title, *lines, ""]))


def _text(value: object) -> str:
    if isinstance(value, list):
        return "; ".join(value) or "none"
    return f"{value:.2f}" if isinstance(value, float) else printable(str(value))
