"""`colo bench emulator`."""

import json
from pathlib import Path

import click

from colo_bench.emulator.accuracy import compare


@click.command("emulator")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--kernels",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of Orion's kernel traces, to predict Tally's pairs kernel by kernel too.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(folder: Path, kernels: Path | None, as_json: bool) -> None:
    """Compare the emulated GPU with pairs of jobs measured on real ones.

    FOLDER holds kace-solo.csv and kace-pairs.csv, from nba556677go/KACE-artifact, and
    tally-solo.csv and tally-pairs.csv, from tally-project/tally-bench.
    """
    results = compare(folder, kernels)
    if as_json:
        click.echo(json.dumps({"results": [result._asdict() for result in results]}, indent=2))
        return
    click.echo(f"{'':44}{'median, × alone':>20}{'error':>24}")
    click.echo(f"{'':38}points  measured  emulated  median     p90   worst")
    for quantity, points, real, emulated, *errors_pct in results:
        errors = "".join(f"{error:7.0f}%" for error in errors_pct)
        click.echo(f"{quantity:38}{points:6}{real:10.2f}{emulated:10.2f}{errors}")
