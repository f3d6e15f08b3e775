"""`colo demo`."""

import textwrap

import click

from slurm_colo.model import ColoError
from slurm_colo.sandbox.demo import Demo, Result
from slurm_colo.sandbox.lifecycle import temporary_sandbox


def _say(text: str) -> None:
    heading = text[0].isdigit()
    click.secho(f"\n{text}" if heading else text, bold=heading)


def _show(text: str) -> None:
    click.echo(textwrap.indent(text.rstrip(), "   "))


def _conclude(result: Result, woke_s: float) -> None:
    _say("5. Measured just now")
    saved = result.jobs - result.gpus
    verdict = "met" if result.slo_met else "MISSED"
    _show(
        f"GPUs saved: {saved} of {result.jobs} ({result.jobs} --colo jobs on {result.gpus} GPUs)\n"
        f"Training beside training: {result.sharing_speed_pct:.0f}% of its speed alone, at worst\n"
        f"Training beside inference: {result.training_pct:.0f}% of its speed alone\n"
        f"Inference latency, p99 through the burst (SLO of {result.slo_ms:g} ms {verdict}):\n"
        + "".join(f"  {name:<20}{p99_ms:6.0f} ms\n" for name, p99_ms in result.p99_ms.items())
        + f"First answer of the server that was swapped out: {woke_s:.1f} s\n"
    )
    _say("\nSlurm, the processes and the signals were real. The GPUs were emulated.")
    _say("To try it yourself: colo sandbox up DIR")


@click.command("demo")
def command() -> None:
    """Show the whole story on a private Slurm cluster, in under three minutes."""
    _say("Starting a private Slurm cluster with emulated GPUs...")
    with temporary_sandbox() as sandbox:
        result = Demo(sandbox, _say, _show).run()
    _say("4. On a site that swaps, an idle 48 GiB server lends its 80 GiB GPU to a 36 GiB trainer.")
    with temporary_sandbox(1, 1, swap_mib=80 * 1024) as sandbox:
        woke_s = Demo(sandbox, _say, _show).swap()
    _conclude(result, woke_s)
    if not result.slo_met:
        raise ColoError(
            "the SLO was missed; the emulator needs a core to itself, so retry when idle"
        )
