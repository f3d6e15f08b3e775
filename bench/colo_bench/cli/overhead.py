"""`colo bench overhead`."""

import json

import click

from colo_bench.overhead import PARTS


@click.command("overhead")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(parts: tuple[str, ...], as_json: bool) -> None:
    """Time a pause and the proxy, and weigh a watcher with 8 emulated GPUs and 32 jobs.

    All three parts run unless some are named. `watcher` takes two minutes on its own sandbox.
    """
    figures = (figure for part in parts or PARTS for figure in PARTS[part]())
    if as_json:
        click.echo(json.dumps({"results": [figure._asdict() for figure in figures]}, indent=2))
        return
    for name, value, unit, target in figures:
        verdict = f"{'under' if value < target else 'OVER'} {target:g}" if target else ""
        click.echo(f"{name:44}{value:7.2f} {unit:13}{verdict}".rstrip())
