"""`colo bench stack`."""

import json

import click

from colo_bench.slo.live_sandbox import whole_stack


@click.command("stack")
@click.option("--seconds", type=click.IntRange(min=10), default=120, help="Of each of two runs.")
@click.option("--seed", type=int, default=1, help="Of the arrivals.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
def command(seconds: int, seed: int, as_json: bool) -> None:
    """Hold an SLO through every part: sbatch, dispatcher, watcher, proxy, emulated GPU.

    A 40 ms server at 30% load, with an SLO of 1.5 × its p99 alone, meets a trainer that wants 100%.
    """
    result = whole_stack(seconds, seed)
    if as_json:
        click.echo(json.dumps(result._asdict(), indent=2))
        return
    click.echo(
        f"{result.requests} requests on real Slurm and an emulated GPU, as the client saw them\n"
        f"p99 alone            {result.alone_p99_ms:.1f} ms\n"
        f"p99 beside training  {result.p99_ms:.1f} ms "
        f"(SLO of {result.target_ms:g} ms {'met' if result.met else 'missed'})\n"
        f"training             {result.training_pct:.0f}% of its speed alone"
    )
    for summary in result.summaries:
        click.echo(f"in a job's log: {summary}")
