"""`colo history`: list, show, export and forget. Import has a module of its own."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from slurm_colo.cli.common import json_option, print_json, user_option, utf8
from slurm_colo.cli.history import display
from slurm_colo.cli.history.importing import import_
from slurm_colo.config import load_settings
from slurm_colo.history.export import save_export, write_export
from slurm_colo.history.remote import PAGE_RUNS, Recent, Selection, Summary, stream_runs
from slurm_colo.model import ColoError, Run, printable
from slurm_colo.rpc.client import Dispatcher


@click.group("history")
def command() -> None:
    """See and manage the recorded runs that placement learns from.

    NAME is a --colo-profile name, or a script's path or the end of it, such as train.sh.
    """


command.add_command(import_)


def _selects(function: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments that choose runs, and pass them on as one Selection."""

    @click.argument("name", type=utf8, required=False)
    @click.option(
        "--run", type=utf8, metavar="ID", help="Only this job or run, as `show` names it."
    )
    @user_option
    @click.option("--all-users", is_flag=True, help="Every user's history (admins only).")
    @wraps(function)
    def select(
        name: str | None, run: str | None, uid: int | None, all_users: bool, **others: Any
    ) -> None:
        if all_users and uid is not None:
            raise click.UsageError("give --user or --all-users, not both")
        function(Selection(uid, all_users, name, run), **others)

    return select


@command.command("list")
@_selects
@json_option
def list_(selection: Selection, as_json: bool) -> None:
    """List programs with their mean utilization and peak memory."""
    summaries = Dispatcher(load_settings()).call("history/list", selection, list[Summary])
    if as_json:
        print_json({"profiles": summaries})
    elif summaries:
        click.echo(display.summary_table(summaries, selection.all_users))
    elif _is_narrow(selection):
        raise _not_found(selection)
    else:
        click.echo(
            "No runs yet. GPU jobs are recorded as they end; see also `colo history import`."
        )


@command.command()
@_selects
@click.option("--last", type=click.IntRange(1, PAGE_RUNS), default=10, help="How many runs.")
@json_option
def show(selection: Selection, last: int, as_json: bool) -> None:
    """Show the latest runs, with their utilization over time."""
    runs = Dispatcher(load_settings()).call("history/recent", Recent(selection, last), list[Run])
    if not runs:
        raise _not_found(selection)
    if as_json:
        print_json({"runs": runs})
    else:
        click.echo(display.run_tables(runs, "utf" not in sys.stdout.encoding.lower()))


@command.command()
@_selects
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    default="-",
    help="The file to write.",
)
def export(selection: Selection, output: str) -> None:
    """Write runs in a form that `import` and `colo plan` read."""
    settings = load_settings()
    if _is_narrow(selection) and not Dispatcher(settings).call(
        "history/recent", Recent(selection, 1), list[Run]
    ):
        raise _not_found(selection)
    runs = stream_runs(settings, selection)
    if output == "-":
        write_export(runs, sys.stdout.buffer)
    else:
        click.echo(f"Wrote {save_export(runs, Path(output))} run(s) to {printable(output)}.")


@command.command()
@_selects
@click.option("--all", "everything", is_flag=True, help="Forget every run.")
@json_option
def forget(selection: Selection, everything: bool, as_json: bool) -> None:
    """Delete a program's runs, say after a change that makes them misleading."""
    if everything == _is_narrow(selection):
        raise click.UsageError("say what to forget: either NAME or --run ID, or else --all")
    count = Dispatcher(load_settings()).call("history/forget", selection, int)
    if not count and not everything:
        raise _not_found(selection)
    if as_json:
        print_json({"forgotten": count})
    else:
        click.echo(f"Forgot {count} run(s).")


def _is_narrow(selection: Selection) -> bool:
    return selection.name is not None or selection.run is not None


def _not_found(selection: Selection) -> ColoError:
    what = selection.name or selection.run
    about = f" of {printable(what)}" if what else ""
    return ColoError(f"the history has no run{about}; `colo history list` shows what it has")
