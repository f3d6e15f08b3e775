"""`colo-status`."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress

import click
import msgspec

from slurm_colo.cli.common import Command, json_option
from slurm_colo.cli.status import view as status_view
from slurm_colo.cli.status.filter import Filter, job_ids, node_names, uids
from slurm_colo.cli.status.screen import Screen
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError, printable
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import Status

_TIMEOUT_S = 10


@click.command("colo-status", cls=Command)
@click.option("-u", "--user", "users", type=uids, metavar="LIST", help="Only these users' jobs.")
@click.option("--me", is_flag=True, help="Only your jobs.")
@click.option(
    "-j",
    "--jobs",
    type=job_ids,
    metavar="LIST",
    help="Explain where these jobs run, or why they wait: 12,15_3 or 15_[0-7].",
)
@click.option(
    "-w", "--nodelist", "nodes", type=node_names, metavar="LIST", help="Only these nodes: n[1-4]."
)
@click.option("-h", "--noheader", is_flag=True, help="Leave out the headings and the summary.")
@click.option("-P", "--parsable", is_flag=True, help="Print a line for each job, divided by |.")
@json_option
@click.option(
    "-i",
    "--iterate",
    "period_s",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    help="Show it again at this interval, until Ctrl-C.",
)
@click.version_option(None, "-V", "--version", package_name="slurm-colo")
def command(
    users: frozenset[int] | None,
    me: bool,
    jobs: frozenset[str] | None,
    nodes: frozenset[str] | None,
    noheader: bool,
    parsable: bool,
    as_json: bool,
    period_s: int | None,
) -> None:
    """Show each GPU's tenants and SLOs, and why jobs wait.

    The options are squeue's. A LIST is divided by commas. Set NO_COLOR for plain text.
    """
    if parsable and as_json:
        raise click.UsageError("give either --parsable or --json")
    wanted = Filter((users or frozenset()) | {os.getuid()} if me else users, jobs, nodes)
    dispatcher = Dispatcher(load_settings(), _TIMEOUT_S)

    def look(screen: Screen) -> list[str]:
        status = wanted.apply(dispatcher.call("status", None, Status))
        if as_json:
            # json escapes all but ASCII, and msgspec indents many times faster than it does.
            text = json.dumps(msgspec.to_builtins(status))
            return [text if period_s else msgspec.json.format(text)]
        if parsable or noheader:
            for problem in status.problems:
                click.echo(f"colo: {printable(problem)}", err=True)
        if parsable:
            return status_view.parsable(status, screen, header=not noheader)
        if jobs and not noheader:
            return status_view.explained(status, screen, jobs, time.time())
        return status_view.overview(status, screen, time.time(), header=not noheader)

    if period_s:
        with suppress(KeyboardInterrupt):
            _iterate(look, period_s, for_people=not (as_json or parsable or noheader))
    else:
        screen = Screen.of_stdout()
        screen.print(look(screen))


def _iterate(look: Callable[[Screen], list[str]], period_s: int, for_people: bool) -> None:
    """A dispatcher that restarts, or a job that has not shown up yet, does not end the watch."""
    while True:
        screen = Screen.of_stdout()  # the window may have been resized
        try:
            lines = look(screen)
        except ColoError as error:
            lines = screen.wrap(f"colo: {error}")
            if not for_people:
                click.echo("\n".join(lines), err=True)
                lines = []
        if for_people:
            screen.redraw([time.ctime(), *lines])
        else:
            screen.print(lines)
        time.sleep(period_s)
