"""`colo sharing`."""

from collections.abc import Callable
from typing import TypeVar

import click
import msgspec

from slurm_colo.cli.common import json_option
from slurm_colo.cli.status.filter import node_names
from slurm_colo.config import load_settings
from slurm_colo.model import printable
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import SiteInfo, Stops, StopSharing
from slurm_colo.slurm.hostlist import compress

Function = TypeVar("Function", bound=Callable[..., None])

_NEIGHBOURS = {"anyone": "anyone's jobs", "account": "your account's jobs", "user": "your own jobs"}


@click.group("sharing", invoke_without_command=True)
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show what this site has turned on. Operators can stop and resume sharing."""
    if context.invoked_subcommand:
        return
    site = Dispatcher(load_settings()).call("site", None, SiteInfo)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(site)))
    elif not site.shares:
        click.echo("This site records GPU jobs, and does not share GPUs yet.")
    else:
        facts = {
            "Partitions": ", ".join(site.partitions) or "not shown",
            "Nodes": "mixed, with ordinary jobs" if site.mixed else "set aside for --colo jobs",
            "By default": ", ".join(site.by_default) or "no; add --colo",
            "Lending": "on, for jobs with --requeue" if site.lend else "off",
            "Preload": "on" if site.preload else "off",
            "Neighbours": _NEIGHBOURS.get(site.share_with, site.share_with),
            "SLOs": "you may set one" if site.may_set_slo else "you may not set one",
            "Stopped": _describe(site.stops),
        }
        click.echo("\n".join(f"{name + ':':<12}{printable(text)}" for name, text in facts.items()))


def _where(function: Function) -> Function:
    for option in (
        click.option(
            "--submissions", is_flag=True, help="Whether new --colo jobs are taken at all."
        ),
        click.option("--account", "accounts", multiple=True, help="Only this account's jobs."),
        click.option("--node", "nodes", type=node_names, metavar="LIST", help="Only these nodes."),
    ):
        option(function)
    return function


@command.command()
@_where
def stop(nodes: frozenset[str] | None, accounts: tuple[str, ...], submissions: bool) -> None:
    """Let no job join another from now on. Without options, everywhere.

    Running jobs go on, and waiting ones get a GPU of their own. With --submissions, new jobs are
    left to Slurm instead, as if they had no --colo.
    """
    _change(nodes, accounts, submissions, resume=False)


@command.command()
@_where
def resume(nodes: frozenset[str] | None, accounts: tuple[str, ...], submissions: bool) -> None:
    """Undo a stop. Without options, undo them all."""
    _change(nodes, accounts, submissions, resume=True)


def _change(
    nodes: frozenset[str] | None, accounts: tuple[str, ...], submissions: bool, *, resume: bool
) -> None:
    everywhere = nodes is None and not (accounts or submissions)
    names = frozenset(name.lower() for each in accounts for name in each.split(","))
    request = StopSharing(Stops(everywhere, nodes or frozenset(), names, submissions), resume)
    stops = Dispatcher(load_settings()).call("stop", request, Stops)
    click.echo(f"Sharing is stopped: {printable(_describe(stops))}")


def _describe(stops: Stops) -> str:
    parts = [
        *["everywhere"] * stops.everywhere,
        *[f"on {compress(sorted(stops.nodes))}"] * bool(stops.nodes),
        *[f"for account {', '.join(sorted(stops.accounts))}"] * bool(stops.accounts),
        *["for new submissions"] * stops.submissions,
    ]
    return "; ".join(parts) or "nowhere"
