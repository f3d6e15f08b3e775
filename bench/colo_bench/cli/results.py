"""`colo bench results`."""

import click

from colo_bench.chaos.results import Results
from colo_bench.chaos.site import chaos_cluster
from colo_bench.cli.chaos import say, tally
from slurm_colo.model import ColoError


@click.command("results")
@click.option("--faults", type=click.IntRange(1), default=100)
@click.option("--seed", type=int, default=0)
@click.option("--slurm", metavar="VERSION", help="As for `colo sandbox up`.")
@click.option("--swap", is_flag=True, help="Turn swapping on, with idle owners that often wake.")
def command(faults: int, seed: int, slurm: str | None, swap: bool) -> None:
    """Inject faults, and check that shared jobs leave the same results as twins without --colo."""
    with chaos_cluster(slurm, swaps=swap) as cluster:
        folder = cluster.sandbox.folder
        click.echo(f"Real Slurm {cluster.release}, emulated GPUs. The jobs are in {cluster.work}.")
        found = Results(cluster, seed, say).run(faults)
        click.echo(f"Faults: {tally(found.faults)}\nPairs of twins: {found.pairs}")
        click.echo(f"Interrupted runs: {', '.join(f'{k} {n}' for k, n in found.cuts.items())}")
        if swap:
            click.echo(f"Swaps: {cluster.count_swaps()}")
            click.echo(f"Faults on a node where an owner was waking: {found.in_swaps}")
        click.echo("\n".join(["Differences:", *(found.differences or ["none"])]))
        if found.differences:
            raise ColoError(f"sharing changed a result; the logs stay in {folder}")
