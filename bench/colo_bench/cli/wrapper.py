"""`colo bench wrapper`."""

import click

from colo_bench.wrapper import measure
from slurm_colo.sandbox.lifecycle import temporary_sandbox


@click.command("wrapper")
@click.option("--rounds", type=click.IntRange(1), default=50, help="Submissions of each kind.")
def command(rounds: int) -> None:
    """Time the sbatch wrapper against sbatch itself, on a sandbox."""
    with temporary_sandbox() as sandbox:
        medians_ms = measure(sandbox, rounds)
    for name, median_ms in medians_ms.items():
        added_ms = median_ms - medians_ms["sbatch"]
        click.echo(f"{name:<20}{median_ms:7.1f} ms at the median, {added_ms:+.1f} ms")
