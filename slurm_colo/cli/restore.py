"""`colo restore`."""

import subprocess
import sys

import click

from slurm_colo.admin.restore import dispatcher_down_s, follow, restore
from slurm_colo.config import Settings, load_settings
from slurm_colo.model import ColoError, printable


@click.command("restore")
@click.option(
    "--if-down",
    is_flag=True,
    help="Only once such calls have missed the dispatcher for dispatcher.restore_after_s.",
)
@click.option("--follow", "follows", is_flag=True, hidden=True)
def command(if_down: bool, follows: bool) -> None:
    """Give each waiting --colo job GPUs to itself. Needs no dispatcher."""
    settings = load_settings()
    if follows:
        follow(settings)
        return
    if if_down:
        down_s = dispatcher_down_s(settings)
        if down_s is None:
            return
        if down_s < settings.dispatcher.restore_after_s:
            click.echo(f"The dispatcher has been down for {down_s:.0f} s; jobs keep waiting.")
            return
    if not restore_aloud(settings, again=not if_down):
        raise ColoError("some jobs stay parked; see why above, and run this as root or SlurmUser")


def restore_aloud(settings: Settings, *, again: bool = True) -> bool:
    """Says what became of the jobs, and returns whether none failed. The timer needs no `again`."""
    result = restore(settings)
    click.echo(f"Jobs restored to whole GPUs: {len(result.restored)}")
    if result.waiting:
        click.echo(f"Jobs that get whole GPUs as soon as they can start: {len(result.waiting)}")
    if result.waiting and again:
        argv = [sys.executable, "-I", "-m", "slurm_colo", "restore", "--follow"]
        null = subprocess.DEVNULL
        subprocess.Popen(argv, stdin=null, stdout=null, stderr=null, start_new_session=True)
    for job_id, reason in result.failed.items():
        click.echo(f"job {job_id} stays parked: {printable(reason)}", err=True)
    return not result.failed
