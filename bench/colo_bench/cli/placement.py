"""`colo bench placement`."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from colo_bench import campus, inference_mix, leases, placement, services
from slurm_colo.cli.columns import format_table
from slurm_colo.plan.folder import read_folder
from slurm_colo.plan.workload import Workload

_PARTS: dict[str, Callable[[Workload], Iterator[placement.Row]]] = {
    "policies": placement.policies,
    "decisions": placement.decisions,
    "scale": placement.scale,
    "guards": placement.guards,
    "mixes": placement.mixes,
    "optimum": placement.optimum,
    "inference": inference_mix.inference,
    "learned": campus.learned,
    "queued": campus.queued,
    "swapped": campus.swapped,
    "owners": campus.owners,
    "leased": campus.leased,
    "leases": leases.leases,
    "services": services.services,
}


@click.command("placement")
@click.argument(
    "folder",
    metavar="[WORKLOAD]",
    required=False,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--part",
    "parts",
    type=click.Choice([*_PARTS, "all"]),
    metavar="PART",
    multiple=True,
    default=["policies", "decisions", "scale"],
    help=f"What to measure: {', '.join(_PARTS)} or all. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(folder: Path | None, parts: Sequence[str], as_json: bool) -> None:
    """Score and time the placement policies. Takes a few minutes.

    WORKLOAD is a folder as for `colo plan`. Without it, a synthetic one of 5,000 jobs is used.
    """
    workload = read_folder(folder, placement.GPU_MEM_MIB) if folder else placement.synthetic()
    results = {}
    for part in _PARTS if "all" in parts else dict.fromkeys(parts):
        click.echo(f"Measuring {part}, replayed on {folder or 'synthetic jobs'}", err=True)
        results[part] = rows = list(_PARTS[part](workload))
        if not as_json:
            cells = [[_cell(value) for value in row.values()] for row in rows]
            click.echo(format_table([list(rows[0]), *cells]) + "\n")
    if as_json:
        click.echo(json.dumps(results, indent=2))


def _cell(value: str | float) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)
