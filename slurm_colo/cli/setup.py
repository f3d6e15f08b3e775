"""`colo setup`."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import IO

import click
import msgspec
from msgspec.structs import replace

from slurm_colo.admin.setup import admin, hazards, scope
from slurm_colo.admin.setup.plan import Host, install, uninstall
from slurm_colo.admin.setup.record import Record, read_scans
from slurm_colo.admin.setup.tree import Change
from slurm_colo.cli.common import node_option
from slurm_colo.cli.restore import restore_aloud
from slurm_colo.gpu.inventory import Inventory, scan
from slurm_colo.model import ColoError, parse_size_mib, printable

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_OUT_OF_DATE = 3  # 1 is a fault, and 2 a wrong option
_OWN_LINES = (
    "Put the changes to Slurm's .conf files into your templates, with their comments. Roll them "
    "out, and run this again."
)


@click.command("setup")
@click.option("--observe-only", is_flag=True, help="Record GPU jobs, and change no scheduling.")
@click.option("--pool", metavar="NODES", help="Share the GPUs of these nodes, such as gpu[01-04].")
@click.option(
    "--mixed/--no-mixed",
    default=None,
    help="Keep ordinary jobs on the pool's nodes too. A new pool's default from Slurm 24.11.",
)
@click.option("--preload/--no-preload", default=None, help="Load the preload into --colo jobs.")
@click.option(
    "--swap", metavar="SIZE", help="Host memory to set aside for swapping each GPU, or 0."
)
@click.option("--partition", metavar="NAME", help="Our own partition, if not colo.")
@click.option(
    "--close-partition", is_flag=True, help="Close that partition to users, if it is still open."
)
@click.option(
    "--gpus",
    metavar="FILE",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    multiple=True,
    help="What --scan printed on the pool's nodes.",
)
@click.option("--scan", "scan_only", is_flag=True, help="Print this node's GPUs, for --gpus.")
@node_option
@click.option("--uninstall", "remove", is_flag=True, help="Restore waiting jobs, then undo it all.")
@click.option(
    "--managed/--no-managed",
    default=None,
    help="Leave Slurm's .conf files to your configuration management, and print their lines.",
)
@click.option("--node-only", is_flag=True, help="Only our files for a node or login host.")
@click.option("--check", is_flag=True, help="Change nothing; exit with 3 if anything is to do.")
@click.option("--json", "as_json", is_flag=True, help="Print the changes as JSON.")
@click.option("--apply", is_flag=True, help="Make the changes, instead of showing them.")
def command(
    observe_only: bool,
    pool: str | None,
    mixed: bool | None,
    preload: bool | None,
    swap: str | None,
    partition: str | None,
    close_partition: bool,
    gpus: Sequence[IO[str]],
    scan_only: bool,
    node: str | None,
    remove: bool,
    managed: bool | None,
    node_only: bool,
    check: bool,
    as_json: bool,
    apply: bool,
) -> None:
    """Install the toolkit in this Slurm cluster. Shows a diff unless --apply is given.

    The first run only observes, unless --pool is given. A later run without options keeps what was
    chosen, and brings the files up to date. With DESTDIR set, files are written under that folder.
    """
    if sum([observe_only, pool is not None, scan_only, remove]) > 1:
        raise click.UsageError("give only one of --observe-only, --pool, --scan and --uninstall")
    chosen_here = pool, mixed, preload, swap, partition, managed, gpus or None, observe_only or None
    chooses = any(each is not None for each in chosen_here) or close_partition
    if node_only and (chooses or remove):
        raise click.UsageError("--node-only follows the controller's choices; give none here")
    if check and apply:
        raise click.UsageError("--check changes nothing; leave out --apply")
    if partition is not None and not re.fullmatch(r"(?!(?i:default|all)$)[\w.-]+", partition):
        raise click.BadParameter("write a plain name, such as colo", param_hint="--partition")
    node = node or admin.short_hostname()
    if scan_only:
        click.echo(msgspec.json.encode(scan(node)))
        return
    destdir = os.environ.get("DESTDIR")
    host = admin.this_host(Path(destdir) if destdir else None)
    if host.tree.cached and not remove:
        admin.require_controllers_choice(host, chooses=chooses)
    if node_only:
        admin.require_record(host)
    before, anew = host.record or Record(), pool is not None
    if pool is None and before.pool and not (observe_only or remove):
        pool = ",".join(found.node for found in before.pool)
    if pool is None and gpus:
        raise click.UsageError("--gpus describes a pool; add --pool NODES")
    if pool is None and mixed:
        raise click.UsageError("--mixed is a kind of pool; add --pool NODES")
    if preload and (pool is None or remove):
        raise click.UsageError("--preload is for jobs that share; add --pool NODES")
    swap_mib = None if swap is None else 0 if swap == "0" else parse_size_mib(swap)
    if swap_mib and (pool is None or remove or preload is False):
        raise click.UsageError("--swap needs a pool and the preload; give it with --pool NODES")
    scans = [*before.pool, *(found for file in gpus for found in read_scans(file, file.name))]
    chosen = [] if pool is None else admin.choose_pool(pool, host.read_slurm(), scans, node)
    if remove:
        plan = uninstall(host, scripts_in_use=not destdir and admin.runs_our_scripts())
    else:
        plan = install(
            host,
            partition or before.partition,
            chosen,
            mixed,
            preload=preload,
            swap_mib=swap_mib,
            anew=anew,
            keep_open=not close_partition,
        )
    managed = before.managed if managed is None else managed
    work = scope.divide(host, plan, managed=managed, node_only=node_only)
    differs = bool(work.ours or work.theirs)
    if apply and differs:
        if not (destdir or node_only):
            _make_way(host, before, chosen, partition or before.partition, mixed, as_json)
            if anew and before.pool:
                admin.require_idle(admin.unbilled())
        host.tree.apply(work.ours)
    if any(found.node == node for found in chosen):
        plan.notes.extend(map(str, hazards.ipc_removed()))
    steps = [_OWN_LINES] * bool(work.theirs) + plan.steps
    if differs:
        steps += admin.closing_steps(
            host, installed=not remove, sharing=bool(chosen), node_only=node_only
        )
    if as_json:
        click.echo(_json(work, plan.notes, steps))
    else:
        _report(work, plan.notes, applied=apply, under=destdir or "")
        _list_steps(steps)
        if work.ours and not apply:
            click.echo("\nNothing was changed. Add --apply to make these changes.")
    if check and steps:
        raise SystemExit(_OUT_OF_DATE)


def _make_way(
    host: Host,
    before: Record,
    chosen: Sequence[Inventory],
    partition: str,
    mixed: bool | None,
    as_json: bool,
) -> None:
    """Leave no job parked for a pool that goes, or running on GPUs that are renamed."""
    wanted = {found.node for found in chosen}
    if not (wanted or before.pool):
        return
    try:
        shared = admin.live_pool()
    except ColoError as error:
        raise ColoError(
            f"{error}; setup must ask slurmctld about the pool's jobs, so start it, or stage the "
            "files with DESTDIR"
        ) from error
    if shared and (not wanted or partition != before.partition):
        settings = host.settings()
        settings = replace(settings, slurm=replace(settings.slurm, partition=before.partition))
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            restore_aloud(settings)
        admin.require_empty()
    unmixing = mixed is False and host.settings().slurm.mixed  # a pool has no place for whole GPUs
    admin.require_idle(shared | wanted if unmixing else shared ^ wanted)


def _report(work: scope.Work, notes: Sequence[str], *, applied: bool, under: str) -> None:
    for change in work.ours:
        if applied:
            verb = "removed" if change.new is None else "wrote"
            click.echo(f"{verb} {under.rstrip('/')}{change.path}")
        else:
            _show(change)
    if work.theirs:
        click.echo("\nFor your configuration management:")
    for change in work.theirs:
        _show(Change(change.path, change.old, change.new or b""))
    if not (work.ours or work.theirs):
        click.echo("There is nothing to change.")
    elif notes:
        click.echo("\n" + "\n".join(notes))


def _show(change: Change) -> None:
    for line in change.diff():
        click.secho(printable(line.expandtabs()), fg=_COLOURS.get(line[:1]))


def _json(work: scope.Work, notes: Sequence[str], steps: Sequence[str]) -> bytes:
    files = [
        {"path": str(change.path), "action": "remove" if change.new is None else "write"}
        for change in work.ours
    ]
    lines = [
        {"path": str(change.path), **dict(zip(("remove", "add"), change.lines(), strict=True))}
        for change in work.theirs
    ]
    report = {"up_to_date": not steps, "files": files, "lines": lines}
    return msgspec.json.format(msgspec.json.encode(report | {"notes": notes, "steps": steps}))


def _list_steps(steps: Sequence[str]) -> None:
    if steps:
        click.echo("\nLeft for you to do:")
    for number, step in enumerate(steps, 1):
        click.echo(f"  {number}. {step}")
