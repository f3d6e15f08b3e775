"""`colo bench gateway`."""

import click

from colo_bench.gateway import measure
from slurm_colo.cli.columns import format_table


@click.command("gateway")
def command() -> None:
    """Measure `colo serve`'s gateway beside nginx. With none, the CPU figures are the server's."""
    head = "gateway", "median ms", "CPU ms a request", "CPU ms a token", "requests a CPU s"
    rows = [[name, *(f"{each:.4g}" for each in costs)] for name, costs in measure()]
    click.echo(format_table([[*head, "MiB with 2,000 streams"], *rows]))
